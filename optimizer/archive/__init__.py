"""The only code that knows how `.pt2` and safetensors files are laid out."""

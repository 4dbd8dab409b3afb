"""Opens and vets a `.pt2` and its safetensors file, and puts outputs in place. Nothing here imports torch."""

"""Models of transformers: `export` makes a folder of programs from one, and `load` makes one from that folder."""

from importlib.util import find_spec

from frostfold.common.errors import UnusableInput

if find_spec("transformers") is None or find_spec("transformers.exporters") is None:
    raise UnusableInput("This needs transformers 5.27 or newer. Run: pip install 'transformers>=5.27' pillow")

from frostfold.hf.exporting import export
from frostfold.hf.loading import load
from frostfold.hf.recording import recording

__all__ = ["export", "load", "recording"]

"""The state that the programs of one model may share, told from their JSON."""

from collections.abc import Iterable
from pathlib import Path

from frostfold.files.container import open_archive
from frostfold.inspection.listing import Listing
from frostfold.inspection.mutation import mutated


def written_weights(programs: Iterable[Path]) -> frozenset[str]:
    """The names of the weights that any of these may write."""
    names: set[str] = set()
    for path in programs:
        with open_archive(path) as archive:
            listing = Listing(archive.document["graph_module"])
            names |= listing.weights.keys() & mutated(listing, distrust_custom_ops=True)
    return frozenset(names)

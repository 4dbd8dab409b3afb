"""`inspect`"""

from pathlib import Path

from frostfold.common.options import StrPath
from frostfold.files.container import open_archive
from frostfold.files.raw_weights import RawWeights
from frostfold.inspection.listing import Listing
from frostfold.inspection.summary import summarize_archive
from frostfold.report.records import Inspection


def inspect(path: StrPath) -> Inspection:
    """Sees a weight that is missing or cut short, but reads none. A graph-only file needs no weights beside it."""
    with open_archive(Path(path)) as archive:
        listing = Listing(archive.document["graph_module"])
        if not archive.external or archive.weights_path.exists():
            RawWeights(archive)
        return summarize_archive(archive, listing)

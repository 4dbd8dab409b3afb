"""The bytes of a program's weights, from its archive or from the safetensors file beside it. Does not import torch."""

import json
import math
import zlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from frostfold.common.errors import UnusableInput, first_line
from frostfold.files import layout, limits
from frostfold.files.container import Archive
from frostfold.files.mapping import map_spans
from frostfold.files.stamps import FileStamp


class RawWeights:
    """The mapped bytes of every weight. Making one checks that they are all there, and reads none of them."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        #: The safetensors file, if the program has no weights without it.
        self.sidecar: Path | None = None
        #: The bytes of each weight in that file, by name. Each is contiguous.
        self.external: dict[str, memoryview] = {}
        #: One for each file that holds weights.
        self.stamps = [archive.stamp]
        if archive.external:
            self.sidecar = archive.weights_path
            self.external = self._map_sidecar(self.sidecar, archive.external)
        payloads = {name: payload for name, payload in archive.payloads.items() if name not in archive.external}
        filled = {name: payload for name, payload in payloads.items() if archive.info(payload.member).file_size}
        for name, payload in filled.items():
            if not payload.is_pickled and payload.span > archive.info(payload.member).file_size:
                raise archive.damaged(f"it holds too little data for '{name}'")
        limits.require_modest_weights(filled.values(), archive.size)
        self._members = [*(payload.member for payload in payloads.values()), *archive.old_pickles]

    def _map_sidecar(self, path: Path, payloads: dict[str, layout.Payload]) -> dict[str, memoryview]:
        if not path.is_file():
            raise UnusableInput(
                f"{path} is missing. It holds the weights, and belongs beside the .pt2 under the same name."
            )
        checksum, shared = self._archive.provenance.weights_checksum, self._archive.provenance.shared_weights
        try:
            self.stamps.append(FileStamp.of(path))
            with path.open("rb") as file:
                if file.peek().startswith(layout.LFS_POINTER):
                    raise UnusableInput(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull'.")
                length = int.from_bytes(file.read(8), "little")
                if not 0 < length <= limits.JSON_BYTES:
                    raise ValueError("it has no safetensors header")
                limits.require_json_content(text := file.read(length))
                header = json.loads(text)
                if header.get(layout.SAFETENSORS_METADATA, {}).get(layout.PAIRING_KEY) != checksum:
                    raise UnusableInput(
                        f"{path} holds the weights of another program. Use the file written with this one."
                    )
                base, spans = file.tell(), {}
                for name in payloads:
                    key = layout.safetensors_key(name)
                    start, end = header[shared["keys"].get(key, key) if shared else key]["data_offsets"]
                    spans[name] = (base + start, base + end)
                views = map_spans(file, spans)
            if any(len(views[name]) != math.prod(each.sizes) * each.width for name, each in payloads.items()):
                raise ValueError("a tensor has the wrong size")
        except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnusableInput(f"{path} is damaged ({first_line(error)}). Copy it again.") from error
        return views

    @cached_property
    def embedded(self) -> dict[str, memoryview]:
        """The bytes of each member of the archive that holds weights."""
        return self._archive.mapped(self._members)

    def require_intact(self) -> None:
        """Reads every byte."""
        self._archive.require_intact(self.embedded)
        checksum = pairing_checksum((name, zlib.crc32(view)) for name, view in self.external.items())
        recorded = self._archive.provenance
        shared = recorded.shared_weights
        if self.sidecar and checksum != (shared["checksum"] if shared else recorded.weights_checksum):
            raise UnusableInput(f"{self.sidecar} is damaged: the weights fail their checksum. Copy it again.")


def pairing_checksum(crcs: Iterable[tuple[str, int]]) -> str:
    """One checksum over the name and CRC-32 of each tensor in a safetensors file. Its program records the same."""
    return f"{zlib.crc32(json.dumps(sorted(crcs)).encode()):08x}"

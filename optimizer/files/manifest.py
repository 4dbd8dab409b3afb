"""`export.json`, which lists the programs of a folder that transformers' exporter wrote. Does not import torch."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from frostfold.common.errors import UnusableInput, first_line
from frostfold.files import layout, limits

NAME = "export.json"
#: The one safetensors file of a folder's programs. Under the name `model` it would pass for a checkpoint.
WEIGHTS = "weights.safetensors"
_SCHEMA = 1
# Transformers passes over a key that it does not know.
_OWN_KEY = "frostfold"


@dataclass(frozen=True)
class Manifest:
    folder: Path
    document: dict[str, Any]
    #: The file of each program, by name.
    programs: dict[str, Path]
    #: The files that frostfold wrote into the folder, if it did.
    written: list[str]

    def listing(self, files: list[str]) -> str:
        """The text for a folder in which frostfold has written these files."""
        return json.dumps(self.document | {_OWN_KEY: {"files": files}}, indent=2) + "\n"


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        cure = f"Run 'frostfold export {folder}' first." if (folder / "config.json").is_file() else "Pass a .pt2 file."
        raise UnusableInput(f"{folder} is a folder without an {NAME}, so it holds no exported model. {cure}")
    try:
        limits.require_json_size(path.stat().st_size)
        document = json.loads(path.read_bytes())
        if document.get("schema_version", _SCHEMA) > _SCHEMA:
            raise UnusableInput(f"{path} is from a newer transformers than frostfold knows. Upgrade frostfold.")
        if (kind := document["export_format"]) != "dynamo":
            raise UnusableInput(f"{folder} holds an export for {str(kind)[:40]}. Export it with DynamoExporter.")
        entries = document["components"].items()
        programs = {layout.plain_name(name): folder / layout.plain_name(entry["file"]) for name, entry in entries}
        if not programs or len(set(programs.values())) < len(programs):
            raise ValueError("it must list one file for each program")
        written = list(map(_inside, document.get(_OWN_KEY, {}).get("files", [])))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, limits.Exceeded) as error:
        raise UnusableInput(f"{path} is damaged ({first_line(error)}). Copy or export it again.") from error
    return Manifest(folder, document, programs, written)


def _inside(file: str) -> str:
    return "/".join(map(layout.plain_name, PurePosixPath(file).parts))

"""Says what a file is, when it is not an exported program."""

from pathlib import Path

from frostfold.files.layout import LFS_POINTER

HOW_TO_EXPORT = "Save the model with torch.export.save(torch.export.export(model, args), path)."


def what_else(path: Path) -> str:
    """For a file that is not a zip."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty. Copy or export it again."
    if start.startswith(b"PK"):
        return "is cut short: the end of the archive is missing. Copy or export it again."
    if start.startswith(LFS_POINTER):
        return "is a Git LFS pointer, not the model itself. Run 'git lfs pull'."
    if start[8:9] == b"{":
        return "is a safetensors file, which holds no graph. Pass the .pt2 file."
    if start.startswith(b"\x80"):
        return f"is a pickle, not an exported program. {HOW_TO_EXPORT}"
    if start.startswith(b"\x08"):
        return f"looks like an ONNX model, not an exported program. {HOW_TO_EXPORT}"
    return f"is not a .pt2 archive. {HOW_TO_EXPORT}"


def what_other_zip(names: list[str]) -> str:
    files = {name.rpartition("/")[2] for name in names}
    if "constants.pkl" in files:
        return f"is a TorchScript archive, not an exported program. {HOW_TO_EXPORT}"
    if "data.pkl" in files:
        return f"is a torch.save checkpoint, which holds no graph. {HOW_TO_EXPORT}"
    if any(name.endswith(".pt2") for name in files):
        return "is a zip with a .pt2 inside. Unzip it first."
    return f"is a zip file, but not a .pt2 archive. {HOW_TO_EXPORT}"

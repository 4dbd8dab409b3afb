import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from frostfold import UnusableInput
from frostfold.common.given_inputs import gather_inputs
from frostfold.graph.sample_inputs import InputMaker
from frostfold.serialization.exported import from_exported

X, Y = torch.arange(6.0).view(2, 3), torch.tensor([4, 5])


class Pair(nn.Module):
    def forward(self, x, y, gain=2):
        return x[:, 0] * y * gain


@pytest.fixture(scope="module")
def pair():
    return InputMaker(from_exported(torch.export.export(Pair(), (X * 0, Y * 0), {"gain": 2})))


@pytest.fixture(scope="module")
def single():
    return InputMaker(from_exported(torch.export.export(nn.ReLU(), (X * 0,))))


def values(maker, given):
    return [[value.tolist() for value in case.inputs if torch.is_tensor(value)] for case in maker.read(given)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.safetensors", lambda path: save_file({"x": X, "y": Y}, path)),
        ("a.npz", lambda path: np.savez(path, y=Y.numpy(), x=X.numpy(), gain=2)),
        ("a.npz", lambda path: np.savez_compressed(path, X.numpy().astype(">f4"), Y.numpy())),
        ("a.pt", lambda path: torch.save({"x": X, "y": Y}, path)),
        ("a.PT", lambda path: torch.save((X, Y), path, _use_new_zipfile_serialization=False)),
        ("a.pth", lambda path: torch.save([{"x": X, "y": Y}], path)),
    ],
)
def test_each_format_is_read_as_a_file_and_from_a_folder(tmp_path, pair, name, write):
    write(tmp_path / name)
    (tmp_path / "notes.txt").write_text("not an input")
    assert values(pair, tmp_path / name) == values(pair, str(tmp_path)) == [[X.tolist(), Y.tolist()]]


@pytest.mark.parametrize(
    "given",
    [{"x": X, "y": Y}, (X, Y), [(X, Y)], [[X, Y]], [((X, Y), {"gain": 2})], [{"x": X.numpy(), "y": Y}]],
)
def test_calls_in_memory(pair, given):
    assert values(pair, given) == [[X.tolist(), Y.tolist()]]


def test_files_and_calls_add_up(tmp_path, single):
    np.save(tmp_path / "stacked.npy", torch.stack([X, X + 1]).numpy())
    torch.save([X + 2, X + 3], tmp_path / "list.pt")
    given = gather_inputs([tmp_path / "stacked.npy", str(tmp_path / "list.pt"), X + 4])
    assert values(single, given) == [[(X + step).tolist()] for step in range(5)]
    assert given.files == [tmp_path / "stacked.npy", tmp_path / "list.pt"]


def test_a_generator_that_refills_one_buffer_can_be_read_twice(single):
    buffer = X.clone()
    given = gather_inputs((buffer.add_(1),) for _ in range(2))
    assert values(single, given) == values(single, given) == [[(X + 1).tolist()], [(X + 2).tolist()]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (7, "not int"),
        (iter(()), "holds no call"),
        ({"z": X}, r"holds \['z'\], and the program takes \['input'\]"),
        ({"input": X.half()}, "float16, and must be torch.float32"),
        ({"input": "text"}, "must be a tensor"),
        (np.array(["a"]), "not a type of number"),
        ([(X, Y)], "int64, and must be"),
        (torch.ones(2, 4), "must be 3"),
        ("missing.npy", "No such file"),
    ],
)
def test_unfit_inputs_are_named(single, given, message):
    with pytest.raises(UnusableInput, match=message):
        single.read(given)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"\x89PNG\r\n"), "a PNG image"),
        (lambda path: path.write_text('{"input": [1]}'), "JSON text"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.write_bytes(b"PK\x03\x04 and no more"), "cut short"),
        (lambda path: path.write_bytes(pickle.dumps(nn.ReLU(), protocol=2)), "more than plain tensors"),
        (lambda path: torch.save(nn.ReLU(), path), "more than plain tensors"),
        (lambda path: torch.export.save(torch.export.export(nn.ReLU(), (X,)), path), "an exported program"),
        (lambda path: path.mkdir(), "holds no .safetensors"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, single, write, message):
    write(tmp_path / "file.pt2")
    with pytest.raises(UnusableInput, match=message):
        single.read(tmp_path / "file.pt2")

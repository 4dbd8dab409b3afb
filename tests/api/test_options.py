from dataclasses import fields

import pytest
import torch
from torch import nn

import frostfold
from frostfold.common.options import Options
from tests.support import randn

MODEL, X = nn.Linear(4, 4), randn(2, 4)
CALLS = {
    "optimize": lambda path, **options: frostfold.optimize(path, **options),
    "preview": lambda path, **options: frostfold.preview(path, **options),
    "why": lambda path, **options: frostfold.why(path, "weight", **options),
    "check": lambda path, **options: frostfold.check(path, frozen=True, **options),
    "observe": lambda path, **options: frostfold.observe(path, **options),
    "split": lambda path, **options: frostfold.split(path, **options),
    "freeze": lambda path, **options: frostfold.freeze(MODEL, (X,), **options),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("options") / "model.pt2"
    torch.export.save(torch.export.export(MODEL, (X,)), path)
    return path


def test_optimize_takes_every_option():
    derived = {"has_given_budget"}
    assert frostfold.OptimizeOptions.__annotations__.keys() == {option.name for option in fields(Options)} - derived


@pytest.mark.parametrize(
    ("call", "options"),
    [
        *((call, {"weights": "external"}) for call in CALLS if call != "observe"),
        *((call, {"verify": True}) for call in ("preview", "why", "check")),
        *((call, {"precision": "bf16"}) for call in ("check", "split", "freeze")),
        *((call, {"inputs": [(X,)]}) for call in ("check", "observe")),
        ("check", {"fuse": "mine=add"}),
        ("split", {"target": "cpu"}),
        ("freeze", {"checkpoint": MODEL.state_dict()}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(path, call, options):
    with pytest.raises(frostfold.UnusableInput, match=next(iter(options))):
        CALLS[call](path, **options)


@pytest.mark.parametrize("call", CALLS)
def test_a_misspelt_option_is_refused(path, call):
    with pytest.raises(frostfold.UnusableInput, match="Did you mean 'max_growth'"):
        CALLS[call](path, maxgrowth=0)


def test_asking_for_what_happens_anyway_is_no_error(path):
    assert frostfold.split(path, target="Portable", weights="embedded", precision=None).report.verification.passed
    assert frostfold.preview(path, verify=False).verification is None


def test_inputs_that_nothing_reads_get_a_warning(path):
    assert frostfold.optimize(path, inputs=[(X,)]).report.warnings == []
    for report in (
        frostfold.optimize(path, inputs=[(X,)], verify=False).report,
        frostfold.preview(path, inputs=[(X,)]),
    ):
        assert report.warnings == ["--inputs was not used, since nothing was verified or calibrated."]


def test_a_generator_of_inputs_serves_calibration_and_verification(path):
    calls = ((randn(2, 4),) for _ in range(8))
    report = frostfold.optimize(path, precision="int8", max_error=0.2, inputs=calls).report
    assert (len(report.precision.calibration), len(report.verification.cases)) == (6, 8)


def test_choices_are_taken_in_any_letter_case(path, tmp_path):
    chosen = {"target": "CPU", "device": "Cpu", "weights": "EMBEDDED", "precision": "BF16", "skip": "Fold-Affine"}
    report = frostfold.optimize(path, tmp_path / "out.pt2", observer="MinMax", verify=False, **chosen).report
    assert report.options.items() >= {"target": "cpu", "precision": "bf16", "skip": ["fold-affine"]}.items()
    assert list(report.files) == [str(tmp_path / "out.pt2")]


def test_a_repeated_option_adds_up_or_is_refused():
    assert Options.parse(fuse=["a=add", "b=sin", "a=mul,cos"]).fuse == {"a": ["add", "mul", "cos"], "b": ["sin"]}
    with pytest.raises(frostfold.UnusableInput, match="both 1 and 2"):
        Options.parse(pin=["x.0=1", "x.0=2"])


def test_printing_needs_a_printer(path):
    with pytest.raises(frostfold.UnusableInput, match="needs a printer"):
        frostfold.preview(path, print_after="fold")


@pytest.mark.parametrize("name", ["a" * 300 + ".md", "file/report.md", "folder.md"])
def test_an_unwritable_report_is_refused_before_any_work(path, tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder.md").mkdir()
    steps = []
    with pytest.raises(frostfold.UnusableInput, match="Cannot write"):
        frostfold.optimize(path, tmp_path / "out.pt2", report=tmp_path / name, progress=steps.append)
    assert (steps, len(list(tmp_path.iterdir()))) == ([], 2)


def test_a_report_in_a_folder_that_refuses_files_is_refused_before_any_work(path, tmp_path, monkeypatch):
    def read_only(*args, **kwargs):
        raise OSError(30, "Read-only file system")

    steps = []
    monkeypatch.setattr("os.mkdir", read_only)  # permissions would not stop a test that runs as root
    with pytest.raises(frostfold.UnusableInput, match=r"r\.md: Read-only"):
        frostfold.optimize(path, report=tmp_path / "r.md", progress=steps.append)
    assert steps == []

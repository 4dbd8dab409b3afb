import json
import subprocess
import sys
import textwrap

import pytest
import torch
from safetensors.torch import save_file

from frostfold.common.sizes import parse_size
from sample_models import build
from tests.support import Model, randn, save


def test_optimize_reports_on_one_screen(run, tmp_path, brief_timing):
    result = run("optimize demo.pt2 --bench")
    assert (result.exit_code, result.stderr) == (0, "")
    assert {path.name for path in tmp_path.iterdir()} == {"demo.pt2", "demo.frozen.pt2", "demo.frozen.safetensors"}
    lines = result.stdout.splitlines()
    assert len(lines) <= 24
    assert lines[0].endswith(" ms with frostfold.load")
    assert max(map(len, lines)) <= 80
    assert all(word in result.stdout for word in ("batch_norm", "fold-affine", "Verified", "Weight bytes"))


def test_show_folded_agrees_with_optimize_and_writes_nothing(run, tmp_path):
    assert "stem.0.weight_folded" in run("inspect demo.pt2 --show-folded").stdout
    planned = json.loads(run("inspect demo.pt2 --show-folded --json").stdout)
    assert len(list(tmp_path.iterdir())) == 1
    done = json.loads(run("optimize demo.pt2 --json").stdout)
    assert planned == done | {"verification": None, "files": {}}
    assert json.loads(run("inspect demo.frozen.pt2 --json").stdout).items() >= done["after"].items()


def test_inspect_shows_the_signature_and_where_a_file_came_from(run):
    assert all(words in run("inspect demo.pt2").stdout for words in ("0 to 64", "stages.*.conv1 x3", torch.__version__))
    run("optimize demo.pt2 --exact --no-verify")
    assert "--target portable --exact" in run("inspect demo.frozen.pt2").stdout


def test_reading_commands_do_without_torch(run):
    lines = ["--help", "inspect demo.pt2", "diff demo.pt2 demo.pt2", "check demo.pt2 --max-size 1g --forbid relu"]
    script = f"import sys, frostfold_cli.app as a\nfor line in {lines}: a.app(line.split(), standalone_mode=False)\n"
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], check=True)


def test_verify_exits_one_on_a_difference(run, tmp_path):
    for name, gain in (("a", 1.0), ("b", 1.01)):
        save(tmp_path, Model(lambda m, x: x * m.gain, gain=torch.tensor(gain)), randn(3), name=name)
    assert run("verify a.pt2 a.pt2").exit_code == 0
    result = run("verify a.pt2 b.pt2 --json")
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (1, False)


def test_split_checkpoint_and_fuse(run, tmp_path):
    assert "Verified" in run("split demo.pt2 -o halves --no-fold-constructors").stdout
    assert "arange" in json.loads(run("inspect halves/main.pt2 --json").stdout)["ops_by_kind"]
    save_file({name: 2 * tensor for name, tensor in build("demo").module.state_dict().items()}, "new.safetensors")
    assert run("optimize demo.pt2 --checkpoint new.safetensors --fuse pointwise=add,relu").exit_code == 0
    assert "pointwise" in run("inspect demo.frozen.pt2").stdout
    assert run("verify demo.pt2 demo.frozen.pt2").exit_code == 1


def test_bench(run):
    gate = run("bench demo.pt2 demo.pt2 --seconds 0 --per-op --min-speedup 1e9")
    assert (gate.exit_code, "FAIL  --min-speedup" in gate.stdout, "(stock torch)" in gate.stdout) == (1, True, True)
    (timing,) = json.loads(run("bench demo.pt2 --seconds 0 --per-op --json").stdout)["timings"]
    assert timing["low"] <= timing["median"] <= timing["high"]
    assert "conv2d" in timing["ops"]
    convs = [step for step in timing["steps"] if step["op"] == "conv2d" and step["kernel"] in ("product", "winograd")]
    assert convs
    assert all(step["limit"] in ("arithmetic", "memory") and step["share"] > 0 for step in convs)
    (timing,) = json.loads(run("bench demo.pt2 --seconds 0 --per-op --json --engine torch").stdout)["timings"]
    assert {step["kernel"] for step in timing["steps"]} == {"torch"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize absent.pt2", "No such file"),
        ("inspect .", "without an export.json"),
        ("verify demo.pt2 absent.pt2", "absent.pt2"),
        ("optimize demo.pt2 --skip fold-afine", "Did you mean 'fold-affine'"),
        ("optimize demo.pt2 --target gpu", "takes portable"),
        ("optimize demo.pt2 --max-growth lots", "not a size"),
        ("optimize demo.pt2 --device cuda:99", "CUDA devices"),
        ("optimize demo.pt2 --import no_such_module", "no_such_module"),
        ("inspect demo.pt2 --keep head", "--show-folded"),
        ("inspect demo.pt2 --report r.md", "--show-folded"),
        ("inspect demo.pt2 --why stages.0.nrom1", "Did you mean 'stages.0.norm1'"),
        ("optimize demo.pt2 --keep haed", "Did you mean 'head'"),
        ("optimize demo.pt2 --report r.txt", ".json, .md or .html"),
        ("optimize demo.pt2 --report absent/r.md", "no folder"),
        ("bench demo.pt2 --min-speedup 2", "two programs"),
        ("bench demo.pt2 demo.pt2 --min-speedup nan", "above zero"),
        ("diff demo.pt2 absent.pt2", "absent.pt2"),
        ("check demo.pt2", "nothing to check"),
        ("check demo.pt2 --forbid batchnorm", "Did you mean 'batch_norm'"),
        ("check demo.pt2 --forbid aten.relu.Tensr", "no op"),
        ("check demo.pt2 --forbid mylib::unheard_of", "no op"),
        ("check demo.pt2 --max-size big", "not a size"),
        ("check demo.pt2 --max-ops 99 --keep head", "--frozen"),
        ("check demo.pt2 --frozen --skip fold-afine", "Did you mean 'fold-affine'"),
    ],
)
def test_an_unusable_input_gets_one_line_and_exit_two(run, tmp_path, line, message):
    result = run(line)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert message in json.loads(run(f"{line} --json").stdout)["error"]
    assert len(list(tmp_path.iterdir())) == 1


def test_import_registers_a_custom_op(run, tmp_path):
    module = """
        import torch

        @torch.library.custom_op("kitchen::whisk", mutates_args=())
        def whisk(x: torch.Tensor) -> torch.Tensor:
            return x.flip(0)

        whisk.register_fake(torch.empty_like)

        if __name__ == "__main__":
            class Model(torch.nn.Module):
                def forward(self, x):
                    return whisk(x) + torch.arange(3)

            torch.export.save(torch.export.export(Model(), (torch.ones(3),)), "custom.pt2")
    """
    (tmp_path / "kitchen_ops.py").write_text(textwrap.dedent(module))
    subprocess.run([sys.executable, "kitchen_ops.py"], check=True)
    assert all(words in run("optimize custom.pt2").stderr for words in ("kitchen::whisk", "at kitchen_ops.py:"))
    assert "Verified" in run("optimize custom.pt2 --import kitchen_ops").stdout


def test_names_from_a_model_stay_text(run, tmp_path):
    name = "[bold]w[/red]"
    save(tmp_path, Model(lambda m, x: x + getattr(m, name).exp(), **{name: randn(3)}), randn(3))
    assert f"{name}_folded" in run("inspect model.pt2 --show-folded").stdout


@pytest.mark.parametrize(
    ("typed", "size"), [("0", 0), ("10MB", 10**7), ("10 MiB", 10 << 20), ("1.5g", 15 * 10**8), (" 2 kb ", 2000)]
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_size(typed) == size

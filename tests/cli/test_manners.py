import json
import os
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.support import Model, batch_norm, conv, cube, posix_only, randn, save

COMMANDS = ("optimize", "inspect", "verify", "diff", "check", "bench")


def in_a_terminal(line, **environment):
    """What a user sees, escape codes and all."""
    screen, terminal = os.openpty()
    command = [sys.executable, "-c", "from frostfold_cli.app import main; main()", *line.split()]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    seen = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment), open(screen, "rb", 0) as reader:  # noqa: PTH123
        os.close(terminal)
        try:
            while chunk := reader.read(4096):
                seen += chunk
        except OSError:  # how Linux ends a terminal's output
            pass
    return seen.decode()


@posix_only
def test_a_terminal_gets_colour_and_a_bar_unless_it_declines(run):
    cyan, bar = "\x1b[36m", "━"
    usual = in_a_terminal("inspect demo.pt2")
    assert (cyan in usual, bar in usual) == (True, True)
    assert cyan not in in_a_terminal("inspect demo.pt2", NO_COLOR="1")
    assert bar not in in_a_terminal("inspect demo.pt2 --quiet")


def test_every_view_fits_80_columns_with_long_names(run, tmp_path):
    model = nn.Sequential(conv(), batch_norm())
    for name in ("convolution_and_normalization", "residual_bottleneck_layers", "feature_pyramid_encoder"):
        model = Model(lambda m, x, name=name: getattr(m, name)(x).relu(), **{name: model})
    save(tmp_path, model, cube())
    for line in (
        "optimize model.pt2",
        "inspect model.pt2",
        "inspect model.pt2 --all",
        "inspect model.pt2 --show-folded",
        "inspect model.pt2 --why *",
        "diff model.pt2 model.frozen.pt2",
        "diff model.pt2 model.frozen.pt2 --all",
        "check model.pt2 --frozen --forbid batch_norm",
    ):
        lines = run(line).stdout.splitlines()
        assert len(lines) > 3
        assert [text for text in lines if len(text) > 80 or text != text.rstrip() or "\x1b" in text] == [], line


def test_a_long_path_is_printed_whole(run, tmp_path):
    name = "a_rather_long_name_" * 6 + ".pt2"
    assert name in run(f"optimize demo.pt2 -o {name} --no-verify").stdout


def test_quiet_prints_only_what_went_wrong(run):
    for line in ("optimize demo.pt2", "verify demo.pt2 demo.frozen.pt2", "check demo.frozen.pt2 --frozen"):
        result = run(f"{line} --quiet")
        assert (result.exit_code, result.output) == (0, "")
    printed = run("check demo.pt2 --max-ops 1 --max-size 1GB -q").stdout
    assert ("--max-ops" in printed, "--max-size" in printed) == (True, False)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_an_example(run, command):
    assert f"  frostfold {command}" in run(f"{command} --help").stdout.partition("Example")[2]


def test_the_shell_completes_commands_and_choices(run):
    def complete(words):
        script = "from frostfold_cli.app import app; app(prog_name='frostfold')"
        asked = {"_FROSTFOLD_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return subprocess.check_output([sys.executable, "-c", script], env=os.environ | asked, text=True).split()

    assert complete("frostfold ch") == ["check"]
    assert complete("frostfold optimize m.pt2 --weights e") == ["embedded", "external"]


def test_reports_are_written_beside_the_json(run, tmp_path):
    printed = json.loads(run("optimize demo.pt2 --report r.json --report r.md --report r.html --json").stdout)
    assert json.loads((tmp_path / "r.json").read_text()) == printed
    assert all("Verified" in (tmp_path / name).read_text() for name in ("r.md", "r.html"))
    assert "Wrote p.md" in run("inspect demo.pt2 --show-folded --report p.md").stdout
    assert "Not verified" in (tmp_path / "p.md").read_text()


def test_check_lists_every_breach_and_exits_one(run):
    gates = "--frozen --forbid aten::batch_norm --forbid dropout --max-size 1kB --max-ops 50"
    result = run(f"check demo.pt2 {gates}")
    assert (result.exit_code, result.stdout.count("FAIL")) == (1, 5)
    run("optimize demo.pt2")
    result = run(f"check demo.frozen.pt2 {gates.replace('1kB', '1.5m')} --json")
    assert (result.exit_code, json.loads(result.stdout)["passed"]) == (0, True)


def test_like_layers_share_a_line_though_their_numbers_end_their_names(run, tmp_path):
    layers = nn.Sequential(OrderedDict((f"norm{number}", batch_norm()) for number in range(30)))
    save(tmp_path, Model(lambda m, x: m.block1(x), block1=layers), cube())
    assert run("check model.pt2 --forbid batch_norm").stdout.splitlines()[1:] == [
        "      batch_norm x30 in block1.norm*"
    ]


def test_advice_to_pin_names_the_dimension(run, tmp_path):
    model = Model(lambda m, x: x + torch.arange(x.shape[1]).exp())
    save(tmp_path, model, randn(2, 5), dynamic=[{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}])
    for view in ("--show-folded", "--why exp"):
        assert "pass --pin inputs_0.1=5." in run(f"inspect model.pt2 {view}").stdout


def test_a_failed_verification_writes_its_report(run, tmp_path):
    save(tmp_path, Model(lambda m, x: m.layer(x), layer=nn.Linear(8, 8)), randn(2, 8))
    result = run("optimize model.pt2 --precision bf16 --max-error 1e-9 --report r.json --report r.html")
    assert (result.exit_code, (tmp_path / "model.frozen.pt2").exists()) == (1, False)
    assert json.loads((tmp_path / "r.json").read_text())["verification"]["passed"] is False
    assert '<div class="note bad">' in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_show_folded_collapses_layers_and_names_a_cure(run):
    printed = run("inspect demo.pt2 --show-folded --max-growth 0").stdout
    assert "stages.*.conv1.weight_folded x3" in printed
    assert "rsqrt ← add ← stem.1.running_var" in printed
    assert "Raise --max-growth" in run("inspect demo.pt2 --show-folded --max-growth 0 --skip fold-affine").stdout


@posix_only
def test_a_name_that_the_system_refuses_gets_one_line(run):
    result = run(f"optimize demo.pt2 -o {'a' * 247}.pt2")
    assert (result.exit_code, result.stderr.count("\n"), "too long" in result.stderr) == (2, 1, True)

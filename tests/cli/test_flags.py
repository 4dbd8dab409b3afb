import json
import textwrap

import pytest
import typer
from safetensors.torch import save_file

import frostfold
from frostfold_cli.app import app
from tests.support import Model, randn, save


@pytest.fixture
def model(run, tmp_path):
    return save(tmp_path, Model(lambda m, x: x.softmax(-1).log() * m.w.exp(), w=randn(3)), randn(3))


@pytest.mark.parametrize(
    ("command", "option_set"),
    [
        ("optimize", frostfold.OptimizeOptions),
        ("inspect", frostfold.PreviewOptions),
        ("check", frostfold.CheckOptions),
        ("split", frostfold.SplitOptions),
    ],
)
def test_a_command_has_the_flags_of_its_function_and_no_others(command, option_set):
    def names(options):
        return {flag.name.partition("/")[0] for flag in frostfold.flags_of(options).values()}

    present = {name for parameter in typer.main.get_command(app).commands[command].params for name in parameter.opts}
    assert present & names(frostfold.OptimizeOptions) == names(option_set)


@pytest.mark.parametrize("line", ["optimize model.pt2", "verify model.pt2 model.pt2", "split model.pt2 -o halves"])
def test_a_second_inputs_adds_to_the_first(run, model, line):
    for name in "ab":
        save_file({"inputs_0": randn(3)}, f"{name}.safetensors")
    printed = json.loads(run(f"{line} --inputs a.safetensors --inputs b.safetensors --json").stdout)
    assert {"a.safetensors", "b.safetensors"} <= set(printed.get("verification", printed)["cases"])


def test_graphs_go_to_stderr(run, model):
    result = run("optimize model.pt2 --check-graph --print-after keep --print-after FOLD --json")
    assert json.loads(result.stdout)["verification"]["passed"]
    before, after = result.stderr.split("# after fold")
    assert ("aten.exp" in before, "aten.exp" in after, "weight w_folded" in after) == (True, False, True)
    assert "The passes are keep, pin" in run("optimize model.pt2 --print-after flod").stderr


def test_import_brings_the_rules_that_a_module_lists(run, model, tmp_path):
    module = """
        from frostfold.extend import arguments, aten, operand, rule

        @rule("my-log-softmax", [aten.log], exact=False)
        def fuse(g, node):
            return g.call_by_name(aten.log_softmax.int, arguments(operand(node)))

        FROSTFOLD_RULES = [fuse]
    """
    (tmp_path / "listed_rules.py").write_text(textwrap.dedent(module))

    def applied(flags):
        printed = run(f"optimize model.pt2 --import listed_rules.py --json {flags}").stdout
        return [rewrite["rule"] for rewrite in json.loads(printed)["rewrites"]]

    assert (applied(""), applied("--skip my-log-softmax")) == (["my-log-softmax"], [])

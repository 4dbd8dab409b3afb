"""Nothing in a file runs as code. Each route gets content that would leave a harmless marker file."""

import io
import json
import pickle
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import frostfold
from frostfold.files import layout
from tests.files.tampering import DECODING, EVERY_COMMAND, add, edit, edit_json, edit_text, run
from tests.support import randn


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Importing the module `leaves_a_marker` makes it, too."""
    path = tmp_path / "marker"
    (tmp_path / "leaves_a_marker.py").write_text(f"open({str(path)!r}, 'w').close()\nthing = {{'A': 1}}\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield path
    sys.modules.pop("leaves_a_marker", None)


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def code(marker):
    return f"open('{marker}', 'w')"


def call_of(document):
    return document["graph_module"]["module_call_graph"][0]["signature"]


def sample_inputs(path, marker):
    edit(path, "sample_inputs/model.pt", lambda _: saved(((Marker(marker),), {})))


def old_weights(path, marker):
    add(path, layout.STATE.pickle("model"), saved({"linear.weight": Marker(marker)}))


def pickled_weight(path, marker):
    edit_text(path, '"use_pickle": false', '"use_pickle": true', "weights_config.json")
    edit(path, "weight_0", lambda _: saved(Marker(marker)))


def opaque_object(path, marker):
    payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    edit_json(path, lambda document: document["config"].update(thing=payload), "constants_config.json")
    add(path, "data/constants/opaque_obj_0", pickle.dumps(Marker(marker)))


def size_expression(make):
    def tamper(path, marker):
        def change(document):
            size = document["graph_module"]["graph"]["tensor_values"]["inputs_0"]["sizes"][0]
            size["as_expr"]["expr_str"] = make(code(marker))

        edit_json(path, change)

    return tamper


def guards(make):
    return lambda path, marker: edit_json(path, lambda document: document.update(guards_code=make(marker)))


def argument_name(path, marker):
    edit_json(path, lambda document: call_of(document).update(forward_arg_names=[f"inputs_0={code(marker)}"]))


def input_name(path, marker):
    edit_text(path, '"name": "inputs_0"', f'"name": "inputs_0={code(marker)}"')


def output_structure(kind, context):
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = json.dumps([1, {"type": kind, "context": context, "children_spec": [leaf]}])
    return lambda path, marker: edit_json(path, lambda document: call_of(document).update(out_spec=spec))


def extra_node(target, arguments):
    def tamper(path, marker):
        inputs = [{"name": name, "arg": value, "kind": 1} for name, value in arguments(marker).items()]
        node = {"target": target, "inputs": inputs, "outputs": [], "metadata": {}}
        edit_json(path, lambda document: document["graph_module"]["graph"]["nodes"].append(node))

    return tamper


ENUM = '[{"__enum__": true, "fqn": "leaves_a_marker:thing", "name": "A"}]'
FACTORY = {"default_factory_module": "leaves_a_marker", "default_factory_name": "thing", "dict_context": ["a"]}
ROUTES = {
    "sample inputs": sample_inputs,
    "weights of old torch": old_weights,
    "pickled weight": pickled_weight,
    "size expression": size_expression(lambda text: text),
    "size expression in a string": size_expression(lambda text: f"Max({text!r}, 1)"),
    "size expression in a list": size_expression(lambda text: [[text]]),
    "size expression in a table": size_expression(lambda text: {"a": text}),
    "guard": guards(lambda marker: [code(marker)]),
    "guard in a table": guards(lambda marker: {code(marker): 1}),
    "guard with a key function": guards(lambda marker: [f"max(('{marker}',), key=torch.os.mkdir)"]),
    "argument name": argument_name,
    "input name": input_name,
    "enum": output_structure("builtins.dict", ENUM),
    "escaped enum": output_structure("builtins.dict", ENUM.replace("__enum", "\\u005f_enum")),
    "defaultdict": output_structure("collections.defaultdict", FACTORY),
    "function for an op": extra_node("torch.os.mkdir", lambda marker: {"path": {"as_string": str(marker)}}),
    "method under torch.ops": extra_node(
        "torch.ops.import_module.__call__", lambda _: {"module": {"as_string": "leaves_a_marker"}}
    ),
    "op that makes a file": extra_node(
        "torch.ops.aten.from_file.default",
        lambda marker: {"filename": {"as_string": str(marker)}, "shared": {"as_bool": True}, "size": {"as_int": 1}},
    ),
}


def open_in_every_way(path, flags="", commands=EVERY_COMMAND):
    """Returns whether each command refused the file."""
    codes = {run(f"{line} {flags}", path).exit_code == 2 for line in commands}
    with suppress(frostfold.FrostfoldError):
        frostfold.load(path)(randn(3, 64))
    return codes


#: These parts are passed over. A file with any other is refused.
PASSED_OVER = ["sample inputs", "enum", "escaped enum", "defaultdict"]


@pytest.mark.parametrize("route", ROUTES)
def test_no_command_runs_any_of_it(source, marker, route):
    ROUTES[route](source, marker)
    open_in_every_way(source)
    assert not marker.exists()
    assert (run("optimize MODEL", source).exit_code == 0) == (route in PASSED_OVER)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="other releases may close some of these")
@pytest.mark.parametrize("route", [*PASSED_OVER, "weights of old torch", "pickled weight", "size expression", "guard"])
def test_the_markers_work_in_stock_torch(source, marker, route):
    ROUTES[route](source, marker)
    with suppress(Exception):
        torch.export.load(source).module()(randn(3, 64))
    assert marker.exists()


@pytest.mark.parametrize("route", [sample_inputs, old_weights, pickled_weight, opaque_object])
def test_pickles_are_opened_only_when_trusted(source, marker, route):
    route(source, marker)
    assert open_in_every_way(source, commands=DECODING) == {route is not sample_inputs}
    assert not marker.exists()
    assert route is sample_inputs or "--trust-pickle" in run("optimize MODEL", source).stderr
    with suppress(frostfold.UnusableInput):
        frostfold.load(source, trust_pickle=True)
    assert marker.exists()


def test_trusting_pickles_trusts_nothing_else(source, marker):
    ROUTES["guard"](source, marker)
    assert open_in_every_way(source, "--trust-pickle", DECODING) == {True}
    assert not marker.exists()


def test_compiled_code_is_copied_and_never_loaded(source):
    """Loading this library would fail."""
    add(source, member := "data/aotinductor/model/model.wrapper.so", b"\x7fELF")
    assert open_in_every_way(source) == {False}
    with zipfile.ZipFile(source.with_name("model.frozen.pt2")) as output:
        assert output.read(f"model/{member}") == b"\x7fELF"

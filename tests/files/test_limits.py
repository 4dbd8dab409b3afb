"""A small file cannot ask for much memory or time."""

import io
import json
import subprocess
import sys
import zipfile

import pytest

from frostfold.files import expressions, limits
from tests.files.tampering import DECODING, assert_refused, edit, edit_json, edit_text

PAST_THE_LIMITS = "past frostfold's limits"


def graph_of(document):
    return document["graph_module"]["graph"]


def nest_graphs(document):
    for _ in range(limits.NESTING + 1):
        inner = {"as_graph": {"name": "body", "graph": graph_of(document)}}
        node = {"target": "torch.ops.higher_order.wrap", "inputs": [{"name": "", "arg": inner}]}
        document["graph_module"]["graph"] = graph_of(document) | {"nodes": [node]}


def nest_outputs(document):
    call = document["graph_module"]["module_call_graph"][0]["signature"]
    spec = json.loads(call["out_spec"])[1]
    for _ in range(limits.NESTING + 1):
        spec = {"type": "builtins.list", "context": "null", "children_spec": [spec]}
    call["out_spec"] = json.dumps([1, spec])


def declare_huge_result(document):
    graph_of(document)["tensor_values"]["mul"]["sizes"][1] = {"as_int": 2**40}


def expand_a_weight(document):
    document["config"]["linear.bias"]["tensor_meta"] |= {"sizes": [{"as_int": 2**32}], "strides": [{"as_int": 0}]}


def size(text):
    return lambda path: edit_text(path, '"expr_str": "', f'"expr_str": "{text} + ')


def guard(text):
    return lambda path: edit_json(path, lambda document: document.update(guards_code=[text]))


@pytest.mark.parametrize(
    "tamper",
    [
        lambda path: edit(path, "models/model.json", lambda _: "[" * 100_000),
        lambda path: edit(path, "models/model.json", lambda _: '{"target":0},' * (limits.NODES + 1)),
        lambda path: edit_json(path, nest_graphs),
        lambda path: edit_json(path, nest_outputs),
        lambda path: edit_json(path, declare_huge_result),
        lambda path: edit_json(path, expand_a_weight, "weights_config.json"),
        lambda path: edit_json(path, lambda document: document["range_constraints"].update({f"u{10**12}": {}})),
        size("9**9**9"),
        size("Pow(Pow(Pow(Integer(9), Integer(99)), Integer(99)), Integer(99))"),
        size("LShift(Integer(1), Integer(99999999999))"),
        size("+".join("1" * limits.EXPRESSION_LENGTH)),
        guard("len('a' * 9999999999)"),
        guard("round(1, -9999999999)"),
    ],
)
def test_past_a_limit_every_command_refuses(source, tamper):
    tamper(source)
    assert_refused(source, PAST_THE_LIMITS)


def test_sample_inputs_cannot_hide_a_bomb(source):
    def compressed(content):
        edit(inner := io.BytesIO(content), "", bytes, zipfile.ZIP_DEFLATED)
        return inner.getvalue()

    edit(source, "sample_inputs/model.pt", compressed)
    assert_refused(source, PAST_THE_LIMITS, DECODING)


@pytest.mark.parametrize(
    ("filler", "count", "message"),
    [(b" ", limits.JSON_BYTES, "MiB of JSON"), (b"[],", limits.JSON_VALUES // 2, "values in its JSON")],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to this limit")
def test_a_compressed_bomb_is_refused_within_little_memory(source, filler, count, message):
    edit(source, "models/model.json", lambda _: None)
    with (
        zipfile.ZipFile(source, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("model/models/model.json", "w") as member,
    ):
        for _ in range(101):
            member.write(filler * (count // 100))
    capped = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)"
    command = [sys.executable, "-c", f"{capped}; from frostfold_cli.app import main; main()", "inspect", source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "Pow(Symbol('s1', positive=True, integer=True), Integer(2))",
        "PowByNatural(Integer(2), CeilToInt(OpaqueUnaryFn_log2(ToFloat(Symbol('s1', integer=True)))))",
        "PowByNatural(Integer(2), Symbol('s1', integer=True))",
        "FloatPow(Float('10000.0', precision=53), Mul(Float('-1.5e-3', precision=53), ToFloat(Symbol('s1'))))",
    ],
)
def test_the_powers_that_models_use_are_within_the_limits(text):
    assert expressions.is_size_expression(text)


@pytest.mark.parametrize(
    "text",
    [
        "0.99**(L['x'].size()[0]*L['x'].size()[1]) < 0.9",
        "2**(L['x'].size()[0]*L['x'].size()[1]) > 9",
        "math.floor(torch._sym_sqrt(L['x'].size()[0])) != inf",
        "L['x'].f_in.size()[0] == L['x']._m.size()[0]",
    ],
)
def test_the_guards_that_models_use_are_admitted(text):
    assert expressions.is_guard(text)

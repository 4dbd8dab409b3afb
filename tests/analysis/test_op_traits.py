"""The table of traits is written by name, so these tests hold it to the ops that torch has."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch.fx import Graph

import frostfold
from frostfold.analysis import ops
from frostfold.common import op_traits
from frostfold.common.op_traits import Trait
from frostfold.extend import OpTable, register_op_traits
from tests.support import Model, export, randn

aten = torch.ops.aten


@pytest.mark.parametrize("table", op_traits.TABLES, ids=lambda table: table.namespace)
def test_every_name_exists(table):
    if table.namespace == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    namespace = getattr(torch.ops, table.namespace)
    names = {name for names in table.traits.values() for name in names.split()}
    assert [name for name in names if not hasattr(namespace, name)] == []
    for name, written in table.written_arguments.items():
        assert set(written.split()) <= {
            argument.name for argument in getattr(namespace, name).default._schema.arguments
        }


def test_every_view_that_a_schema_declares_is_listed():
    def is_view(schema):
        alias = schema.arguments[0].alias_info if schema.arguments else None
        name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
        return alias is not None and not alias.is_write and torch._C._dispatch_has_kernel(name)

    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    declared = {schema.name.replace("::", ".") for schema in schemas if is_view(schema) and "_test_" not in schema.name}
    listed = set().union(*map(op_traits.names_with, (Trait.VIEW, Trait.RESHAPE, Trait.MAY_VIEW)))
    assert len(declared) > 50
    assert declared - listed == set()


@pytest.mark.parametrize(
    ("op", "writes"),
    [
        (aten.batch_norm_gather_stats.default, True),
        (aten.batch_norm_gather_stats_with_counts.default, True),
        (aten.batch_norm_update_stats.default, True),
        (aten._batch_norm_no_update.default, False),
    ],
)
def test_statistics_that_no_schema_declares_are_written(op, writes):
    graph = Graph()
    given = {argument.name: graph.placeholder(argument.name) for argument in op._schema.arguments}
    statistics = [given["running_mean"], given["running_var"]]
    assert ops.written_inputs(graph.call_function(op, tuple(given.values()))) == (statistics if writes else [])


def test_a_misspelt_name_is_an_error():
    with pytest.raises(AttributeError, match="reshap"):
        ops.named("view reshap")


def test_the_ops_of_a_registered_namespace_fold(monkeypatch):
    @torch.library.custom_op("frostfold_traits::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    halve.register_fake(torch.empty_like)
    program = export(Model(lambda m, x: x + halve(m.w), w=randn(3)), randn(3))
    assert frostfold.preview(program).folded == []
    monkeypatch.setattr(op_traits, "TABLES", list(op_traits.TABLES))
    monkeypatch.setattr(op_traits, "NAMESPACES", set(op_traits.NAMESPACES))
    register_op_traits(OpTable("frostfold_traits"))
    assert frostfold.optimize(program).report.after.ops_by_kind == {"add": 1}

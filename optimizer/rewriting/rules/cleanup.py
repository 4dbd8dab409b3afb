"""Ops that do nothing, work that is done twice, and decomposed forms of single ops."""

import torch
from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.layouts import has_same_layout
from frostfold.graph import marks
from frostfold.graph.fakes import argument_key
from frostfold.graph.nodes import arguments, aten, dtype, fake, is_static, is_tensor, operand, rank, shape
from frostfold.rewriting import build
from frostfold.rewriting.rewriter import Rewriter
from frostfold.rewriting.rule import Refusal, Replacement, rule

_END = 2**63 - 1


def _identity(node: Node) -> object:
    return node.target, argument_key(node.args), argument_key(dict(node.kwargs))


@rule("common-subexpression", None, exact=True)
def reuse_equal_node(g: Rewriter, node: Node) -> Replacement:
    key = _identity(node)
    twin = g.index.setdefault(key, node)
    if twin._erased or _identity(twin) != key:
        twin = g.index[key] = node
    return None if twin is node else twin


@rule("no-op", ops.named("clone contiguous lift_fresh_copy _to_copy to"), exact=True)
def drop_copy(g: Rewriter, node: Node) -> Replacement:
    source, given = operand(node), arguments(node)
    if (dtype(node), fake(node).device) != (dtype(source), fake(source).device):
        return None
    if g.op(node) in ops.CASTS and source not in g.sure_dtypes:
        return None
    sets_layout = g.op(node) is aten.contiguous or given.get("memory_format") not in (None, torch.preserve_format)
    if sets_layout and (marks.RESTORES_LAYOUT.is_on(node) or not g.layouts_are_free):
        return None
    if any(map(ops.loses_precision_by_layout, node.users)):
        return None
    # A reshape makes its own copy where it needs one.
    only_reshaped = all(g.op(user) is aten.reshape for user in node.users) and len(node.users) == 1
    is_idle = has_same_layout(fake(node), fake(source)) and not (sets_layout and source in g.callers_layouts)
    return source if is_idle or (only_reshaped and node not in g.effects.returned) else None


@rule("no-op", ops.named("expand repeat tile slice narrow pad constant_pad_nd cat concat"), exact=True)
def drop_resize(g: Rewriter, node: Node) -> Replacement:
    given = arguments(node)
    sources = given.get("tensors", [operand(node)])
    if len(sources) != 1 or shape(sources[0]) != shape(node) or any(given.get("pad", ())):
        return None
    if g.op(node) is aten.slice and not is_static([shape(node)[given["dim"]]]):
        # The recorded size of a dynamic slice is only what it was at the example's sizes.
        whole = given["start"] in (None, 0) and given["end"] in (None, _END) and given["step"] == 1
        return sources[0] if whole else None
    return sources[0]  # type: ignore[no-any-return]


@rule("no-op", ops.named("mul div add sub pow"), exact=True)
def drop_neutral_arithmetic(g: Rewriter, node: Node) -> Replacement:
    """x * 1, x / 1, x ** 1 and x - 0. Not x + 0 on floats, which turns -0.0 into 0.0."""
    if len(node.args) != 2 or node.kwargs or not is_tensor(node.args[0]) or isinstance(node.args[1], Node):
        return None
    source, number = operand(node), node.args[1]
    if dtype(source) != dtype(node) or dtype(node).is_complex or source not in g.sure_dtypes:
        return None
    if g.op(node) in (aten.add, aten.sub):
        keeps_sign = g.op(node) is aten.sub and repr(number) != "-0.0"
        return source if number == 0 and (keeps_sign or not dtype(node).is_floating_point) else None
    return source if number == 1 else None


@rule("no-op", ops.named("to _to_copy"), exact=True)
def drop_round_trip(g: Rewriter, node: Node) -> Replacement:
    """A cast to a wider float and back."""
    wide = operand(node)
    if g.op(wide) not in ops.CASTS or not dtype(node).is_floating_point or dtype(node).itemsize < 2:
        return None
    source = operand(wide)
    is_lossless = dtype(wide).is_floating_point and dtype(wide).itemsize > dtype(node).itemsize
    same = source in g.sure_dtypes and argument_key(fake(source)) == argument_key(fake(node))
    return source if is_lossless and same and g.layouts_are_free else None


_FILLS = {
    aten.zeros_like: 0,
    aten.new_zeros: 0,
    aten.ones_like: 1,
    aten.new_ones: 1,
    aten.full_like: None,
    aten.new_full: None,
}


@rule("static-constructor", _FILLS, exact=True)
def construct_without_input(g: Rewriter, node: Node) -> Replacement:
    """`ones_like(x)` reads nothing from `x` but what the graph already knows."""
    value = arguments(node).get("fill_value", _FILLS[g.op(node)])
    if not is_static(shape(node)) or isinstance(value, Node) or node not in g.sure_dtypes or node in g.effects.returned:
        return None
    return build.full(g, shape(node), value, like=node) if fake(node).is_contiguous() else None


@rule("recompose", ops.named("native_layer_norm _native_batch_norm_legit_no_training native_dropout"), exact=True)
def recompose_first_result(g: Rewriter, node: Node) -> Replacement:
    """Decomposed ops return statistics for training, which nothing reads."""
    if [user.args[1:] for user in node.users] != [(0,)] or g.op(item := next(iter(node.users))) is None:
        return None
    given = arguments(node)
    if g.op(node) is aten.native_dropout:
        return {item: g.call(aten.clone.default, operand(node))}
    if g.op(node) is aten.native_layer_norm:
        return {item: g.call_by_name(aten.layer_norm.default, given)}
    return {item: g.call_by_name(aten.batch_norm.default, given | {"training": False, "cudnn_enabled": True})}


def zero_padding(g: Rewriter, node: Node, spatial: int) -> list[tuple[int, int]] | None:
    """The zeros before and after each of the last `spatial` dimensions, if adding those is all that `node` does."""
    if g.op(node) not in (aten.pad, aten.constant_pad_nd):
        return None
    given = arguments(node)
    amounts = [*given["pad"], *[0] * (2 * spatial - len(given["pad"]))]
    if given.get("mode", "constant") != "constant" or given["value"] not in (None, 0):
        return None
    if len(amounts) > 2 * spatial or not is_static(amounts) or min(amounts) < 0:
        return None
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


@rule("fold-padding", ops.named("conv1d conv2d conv3d convolution"), exact=False)
def fold_padding(g: Rewriter, node: Node) -> Replacement:
    """conv(pad(x)) = conv(x) with more padding, if the padding is zeros and the same on both sides."""
    given = arguments(node)
    sides = zero_padding(g, given["input"], rank(given["weight"]) - 2)
    own = [0] if given["padding"] == "valid" else given["padding"]
    if not sides or given.get("transposed") or isinstance(own, str) or not is_static(own):
        return None
    if any(left != right for left, right in sides):
        raise Refusal(
            "the padding differs between the two sides, and a convolution pads both alike", "Pad both sides alike."
        )
    if len(own) == 1:
        own = list(own) * len(sides)
    padding = [mine + extra for mine, (extra, _) in zip(own, sides, strict=True)]
    return g.call_by_name(g.op(node).default, given | {"input": operand(given["input"]), "padding": padding})


RULES = (
    reuse_equal_node,
    drop_copy,
    drop_resize,
    drop_neutral_arithmetic,
    drop_round_trip,
    construct_without_input,
    recompose_first_result,
    fold_padding,
)

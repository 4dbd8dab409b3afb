"""A second look at programs in half precision, where a real fault can be smaller than the rounding of activations.

Both programs run with activations in float32. All that can then set right programs apart is the rounding of the
weights that folding made.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from frostfold.analysis import ops
from frostfold.graph.nodes import ancestors, dtype, fake, is_tensor, packet, placeholders
from frostfold.graph.program import Program
from frostfold.graph.scratch import ALLOWANCE
from frostfold.verification.compare import length, widened
from frostfold.verification.judge import Call
from frostfold.verification.observations import Slot, numbers_in
from frostfold.verification.runner import Runner

_HALVES = (torch.float16, torch.bfloat16)
# A new weight is moved by this many times its dtype's epsilon, which is half as much again as rounding it did.
_MOVE = 0.3
# A difference may be this many times the largest that such moves cause in so many runs.
_MARGIN, _RUNS = 2.0, 16
_NOISE_PERIOD = 65521


class _Widening:
    """Edits a module so that all that depends on its inputs runs in float32. Constants are computed as before."""

    def __init__(self, program: Program, moved: Collection[Node] = ()) -> None:
        """The constants that are made of the weights in `moved` are disturbed, once a seed is chosen."""
        self._inputs = {node.name for node in program.user_inputs}
        self._moved = {node.name for node in moved}
        self._draws: Tensor | None = None

    def choose(self, seed: int) -> None:
        self._draws = torch.randn(_NOISE_PERIOD, generator=torch.Generator().manual_seed(seed)) * _MOVE

    def attach(self, module: GraphModule) -> None:
        graph = module.graph

        def readers_of(names: set[str]) -> list[Node]:
            return ancestors((node for node in placeholders(graph) if node.name in names), lambda node: node.users)

        dynamic = set(readers_of(self._inputs))
        moved = set(readers_of(self._moved)) - dynamic
        conversions = {node for node in dynamic if packet(node) in ops.CASTS and not ops.aliased_inputs(node)}
        for node in [node for node in graph.nodes if node in dynamic and node.op == "call_function"]:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _wide_dtype)
            for source in node.all_input_nodes:
                if is_tensor(source) and dtype(source) in _HALVES:
                    with graph.inserting_before(node):
                        node.replace_input_with(source, graph.call_function(self._wide, (source, source in moved)))
            if node in conversions:
                _copy_result(node)
        module.recompile()

    def _wide(self, value: Tensor, is_moved: bool) -> Tensor:
        wide = value.float()
        if not is_moved or self._draws is None:
            return wide
        factors = 1 + self._draws.to(value.device) * torch.finfo(value.dtype).eps
        # Weights of one size must not all get the same factors.
        self._draws = self._draws.roll(1009)
        repeats = value.numel() // _NOISE_PERIOD + 1
        return wide.mul_(factors.repeat(repeats)[: value.numel()].view(value.shape))


def _copy_result(cast: Node) -> None:
    """A cast that now changes nothing would return its operand, which later ops may overwrite."""
    with cast.graph.inserting_after(cast):
        copy = cast.graph.call_function(torch.clone, (cast,))
    copy.meta["val"] = fake(cast)
    cast.replace_all_uses_with(copy, lambda user: user is not copy)


def _wide_dtype(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _HALVES else argument


def finite_part(value: Any) -> Tensor:
    return widened(numbers_in(value)).nan_to_num(0, 0, 0)


def deserves_second_look(program: Program) -> bool:
    """Each weight is copied to float32 while it is in use, so none may be too large for that."""
    sizes = [tensor.nbytes for tensor in program.tensors.values() if tensor.dtype in _HALVES]
    return bool(sizes) and 2 * max(sizes) <= ALLOWANCE


def find_fault(
    original: Program, candidate: Program, call: Call, differences: Mapping[Slot, Tensor]
) -> tuple[Slot, float] | None:
    """An output that is off by more than the rounding of weights explains, and the share of it that is explained.

    `differences` are the candidate's outputs less the original's, as both really run.
    """
    widening = _Widening(candidate, _new_weights(original, candidate))
    first, second = Runner(original, "cpu", edit=_Widening(original)), Runner(candidate, "cpu", edit=widening)
    if first.has_state or second.has_state:
        return None

    def run(runner: Runner) -> dict[Slot, Tensor]:
        observed = runner(call)
        return {slot: finite_part(observed[slot]) for slot in differences}

    try:
        expected, actual = run(first), run(second)
    except Exception:  # an op that takes only half precision
        return None
    epsilon = max(torch.finfo(tensor.dtype).eps for tensor in original.tensors.values() if tensor.dtype in _HALVES)
    suspects = {
        slot: length(actual[slot] - expected[slot])
        for slot, difference in differences.items()
        if expected[slot].shape == actual[slot].shape == difference.shape
        and _accounts_for(actual[slot] - expected[slot], difference)
    }
    # Even without new weights, a literal may have been rounded.
    allowed = {slot: epsilon / 2 * length(expected[slot] - expected[slot].mean()) for slot in suspects}
    for seed in range(_RUNS):
        if all(size <= allowed[slot] for slot, size in suspects.items()):
            return None
        widening.choose(seed)
        moved = run(second)
        for slot in suspects:
            allowed[slot] = max(allowed[slot], _MARGIN * length(moved[slot] - actual[slot]))
    failing = [slot for slot, size in suspects.items() if size > allowed[slot]]
    return (failing[0], allowed[failing[0]] / suspects[failing[0]]) if failing else None


def _accounts_for(wide: Tensor, real: Tensor) -> bool:
    """Whether the difference in float32 is a good part of the real one, and not an effect of widening itself."""
    overlap = float((wide.double() * real).sum())
    return length(wide) > length(real) / 3 and overlap > length(wide) ** 2 / 2


def _new_weights(original: Program, candidate: Program) -> list[Node]:
    """The candidate's weights in half precision, except those that hold the entries of an original one in any order."""

    def checksums(program: Program) -> dict[Node, tuple[int, int]]:
        halves = {node: tensor for node, tensor in program.tensors.items() if tensor.dtype in _HALVES}
        return {node: (t.numel(), int(t.view(torch.int16).sum(dtype=torch.int32))) for node, t in halves.items()}

    old = set(checksums(original).values())
    return [node for node, checksum in checksums(candidate).items() if checksum not in old]

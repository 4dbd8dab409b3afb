"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from frostfold.runtime.engine.kernels.recurrence import Recurrence
from frostfold.runtime.engine.lowering import weights
from frostfold.runtime.engine.lowering.builder import MISFIT, Builder, lowers
from frostfold.runtime.engine.lowering.movement import cat, stack
from frostfold.runtime.engine.lowering.products import linear
from frostfold.runtime.engine.plan.expressions import Computed
from frostfold.runtime.engine.plan.views import View

_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def recurrent(
    cell: str, b: Builder, x: View, initial: View | Sequence[View], parameters: Sequence[View], *options: Any
) -> list[View]:
    """The last layer's hidden state at each step, and then each kind of state after the last step."""
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    initial = [initial] if isinstance(initial, View) else initial
    directions, per_direction = 2 if is_bidirectional else 1, 4 if has_biases else 2
    b.require_floats(x, *initial, *parameters)
    b.require(b.dtype == torch.float32 and x.rank == 3, "it is not a batch in fp32")
    b.require(not (dropout and is_training), "it is random")
    b.require(len(parameters) == layers * directions * per_direction, "it projects its state")
    b.require(all(map(weights.is_weight, parameters)), "its weights are not constant")
    b.require(len(initial) == (2 if cell == "lstm" else 1), MISFIT)
    x = x.move(0, 1) if is_batch_first else x
    for state in initial:
        b.require_sizes(state.sizes, (layers * directions, x.sizes[1], parameters[1].sizes[-1]))

    finals = []
    for layer in range(layers):
        hidden = []
        for direction in range(directions):
            position = layer * directions + direction
            own = parameters[position * per_direction : (position + 1) * per_direction]
            states = _sweep(b, cell, x, [state.select(0, position) for state in initial], own, direction == 1)
            hidden.append(states.select(2, 0))
            finals.append(states.select(0, 0 if direction else x.sizes[0] - 1))
        x = cat(b, hidden, 2) if is_bidirectional else hidden[0]
    last = (stack(b, [states.select(1, kind) for states in finals], 0) for kind in range(len(initial)))
    return [x.move(0, 1) if is_batch_first else x, *last]


def _sweep(b: Builder, cell: str, x: View, initial: list[View], parameters: Sequence[View], is_reversed: bool) -> View:
    """One layer in one direction. Returns [time, batch, state, feature]."""
    input_weight, weight, input_bias, bias = (*parameters, None, None)[:4]
    assert input_weight and weight
    length, batch, gates, features = *x.sizes[:2], _GATES[cell], weight.sizes[-1]
    b.require_sizes(weight.sizes, (gates * features, features))
    b.require(all(view.sizes[0] == gates * features for view in parameters), MISFIT)
    from_input = linear(b, x, input_weight, input_bias).unflatten(2, gates, features)

    states = b.temporary((length + 1, batch, len(initial), features), torch.float32)
    for kind, state in enumerate(initial):
        b.store(states.select(0, length if is_reversed else 0).select(1, kind), state)
    earlier, later = states.narrow(0, 0, length), states.narrow(0, 1, length)
    previous, output = (later, earlier) if is_reversed else (earlier, later)
    panels, tile = weights.packed(b, weight.unflatten(0, gates, features), 1)
    bias = bias and b.as_rows(bias).unflatten(0, gates, features)
    return b.add(Recurrence(output, Computed(), previous, from_input, panels, bias, tile, cell, is_reversed))


for _name, _cell in (("lstm", "lstm"), ("gru", "gru"), ("rnn_tanh", "tanh"), ("rnn_relu", "relu")):
    lowers(f"{_name}.input")(partial(recurrent, _cell))

"""The steps of a recurrent layer in one direction. The inputs' share of each gate comes from a product before it."""

from dataclasses import dataclass
from typing import Any

from frostfold.runtime.engine.kernels.functions import FUNCTIONS, sigmoid, tanh
from frostfold.runtime.engine.kernels.kernel import Kernel
from frostfold.runtime.engine.kernels.tile import ROWS, multiply, rows_of_tile, steps_per_load
from frostfold.runtime.engine.native.language import (
    INT,
    Lanes,
    Operand,
    Value,
    ceil_div,
    fma,
    loop,
    machine,
    on_stack,
    smaller,
)
from frostfold.runtime.engine.native.threads import Team
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View


@dataclass(frozen=True)
class Recurrence(Kernel):
    """The output is [time, batch, state, feature]: the hidden state and, for an LSTM, the cell's.

    Each thread keeps the same features at every step, so that its part of the weights stays in its own cache.
    """

    #: The states before each step. But for the first, they are those of the output, which therefore takes no epilogue.
    previous: View
    #: [time, batch, gate, feature]
    from_input: View
    #: [gate, panel, step, column] and [gate, feature]
    panels: View
    bias: View | None
    tile: Any
    #: "lstm", "gru", or the activation of a plain layer.
    cell: str
    is_reversed: bool
    label = "recurrence"

    @property
    def flops(self) -> Size:
        return 2 * self.from_input.count * self.output.sizes[3]

    def emit(self, team: Team) -> None:
        length, batch, _, features = self.output.sizes
        gates, panels, _, _ = self.panels.sizes
        width, whole = self.panels.sizes[3] // steps_per_load(self.panels.dtype), Lanes(machine().lanes)
        sums, offsets, tiles = on_stack(gates * ROWS * width), on_stack(ROWS, INT), ceil_div(batch, ROWS)
        for row in range(ROWS):
            offsets[row] = row * self.previous.strides[1]
        for step in loop(0, length):
            time = length - 1 - step if self.is_reversed else step
            for unit in loop(*team.share(panels * tiles)):
                panel, (first_row, rows) = unit // tiles, rows_of_tile(unit % tiles, batch)
                for gate in loop(0, gates):
                    multiply(
                        self.tile,
                        sums + gate * ROWS * width,
                        rows=rows,
                        source=self.previous.at(time, first_row),
                        offsets=offsets,
                        steps=features,
                        panel=self.panels.at(gate, panel),
                        panel_stride=self.panels.strides[2],
                    )
                present = smaller(features - panel * width, width)
                for row in loop(0, rows):
                    for column in loop(0, present, whole.count):
                        lanes = whole if features % whole.count == 0 else Lanes.first(present - column, whole.count)
                        own = [(sums + (gate * ROWS + row) * width + column).load(whole) for gate in range(gates)]
                        self._emit_cell(time, first_row + row, panel * width + column, lanes, own)
            team.barrier()

    def _emit_cell(self, time: Operand, row: Operand, feature: Operand, lanes: Lanes, recurrent: list[Value]) -> None:
        if self.bias:
            recurrent = [total + self.bias.at(gate, feature).load(lanes) for gate, total in enumerate(recurrent)]
        given = [self.from_input.at(time, row, gate, feature).load(lanes) for gate in range(len(recurrent))]
        gates = [one + other for one, other in zip(given, recurrent, strict=True)]
        old = self.previous.at(time, row, self.output.sizes[2] - 1, feature).load(lanes)
        if self.cell == "lstm":
            cell = fma(sigmoid(gates[1]), old, sigmoid(gates[0]) * tanh(gates[2]))
            states = [sigmoid(gates[3]) * tanh(cell), cell]
        elif self.cell == "gru":
            new = tanh(fma(sigmoid(gates[0]), recurrent[2], given[2]))
            states = [fma(old - new, sigmoid(gates[1]), new)]
        else:
            states = [FUNCTIONS[self.cell](gates[0])]
        for position, state in enumerate(states):
            self.output.at(time, row, position, feature).store(state, lanes)

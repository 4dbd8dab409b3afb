"""Valid inputs for a program: its example, others like it, other sizes, and the user's own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from frostfold.common.errors import InputRejected
from frostfold.common.given_inputs import Inputs, gather_inputs
from frostfold.graph.calling import CallingConvention
from frostfold.graph.cases import Case
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.given_cases import CaseReader
from frostfold.graph.nodes import example, fake, is_tensor
from frostfold.graph.program import Program
from frostfold.graph.tensors import dense_strides, has_data, is_plain, with_strides
from frostfold.graph.variations import Variation, Variator

__all__ = ["Case", "InputMaker"]

_LABELS = {
    Variation.WIDE: "variation 1 of the example",
    Variation.FLIPPED: "variation 2 of the example",
    Variation.HIDDEN_ROW: "a variation that masks a whole row",
    Variation.GUESSED: "the example with its uniform inputs changed",
}
_USUAL = (Variation.WIDE, Variation.FLIPPED)
_SIZES_TRIED = 64
_HUGE = 2**24


class InputMaker:
    """Makes flat inputs that a program's guards accept. The same program always gets the same ones."""

    def __init__(self, program: Program) -> None:
        self._nodes = program.user_inputs
        self._dimensions = Dimensions(program)
        self.calling = CallingConvention(program)
        self._random = torch.Generator().manual_seed(0)
        self._stored = self._flat_example(program)
        self._example = self._stored or [self._invented(fake(node)) for node in self._nodes]
        self._reader = CaseReader(program, self.calling, self._example)

    def _flat_example(self, program: Program) -> list[Any] | None:
        if program.interface.example is None:
            return None
        try:
            flat = self.calling.flatten(*program.interface.example)
        except InputRejected:
            return None
        if not all(is_plain(value) and has_data(value) for value in flat if isinstance(value, Tensor)):
            return None
        return [value.detach() if isinstance(value, Tensor) else value for value in flat]

    def _invented(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return example(like)
        sizes, strides = [*map(example, like.shape)], [*map(example, like.stride())]
        is_real = like.is_floating_point() or like.is_complex()
        values = torch.randn(sizes, generator=self._random) if is_real else torch.ones(sizes)
        return with_strides(values.to(like.dtype), dense_strides(sizes, [stride or 1 for stride in strides]))

    def typical(self, given: Inputs | None) -> list[Any]:
        """The user's first call, or else the example."""
        return self._example if given is None else self.read(given)[0].inputs

    def cases(self, given: Inputs | None) -> list[Case]:
        """The example, then the user's inputs or else variations of it, then each dynamic dimension at other sizes."""
        variators = {
            position: Variator(node, value, self._random)
            for position, (node, value) in enumerate(zip(self._nodes, self._example, strict=True))
            if isinstance(value, Tensor)
        }

        def varied(flat: list[Any], variation: Variation) -> list[Any]:
            return [
                variators[position].vary(value, variation) if position in variators else value
                for position, value in enumerate(flat)
            ]

        cases = [Case("the example" if self._stored else "made-up inputs", self._example, made_up=not self._stored)]
        if given is not None:
            cases += self.read(given)
        else:
            for variation, label in _LABELS.items():
                # Inputs that cannot vary still get more calls, for the sake of state.
                if variation in _USUAL or any(variator.needs(variation) for variator in variators.values()):
                    cases.append(Case(label, varied(self._example, variation), is_extreme=variation not in _USUAL))
        for symbol in self._dimensions.symbols:
            for sizes in self._extremes(symbol):
                place = next(place for place in self._dimensions.dynamic if symbol in place.size.free_symbols)
                label = f"{place.name}={place.size.xreplace(sizes)}"
                cases.append(Case(label, varied(self.resized(sizes), Variation.WIDE)))
        return cases

    def largest(self) -> Iterator[list[Any]]:
        """Inputs without data, each with one dimension at the top of its range. They are too large to run."""
        for symbol in self._dimensions.symbols:
            top = int(min(self._dimensions.limits(symbol)[1], _HUGE))
            if self.calling.accepts(blanks := self._blanks(self._dimensions.examples() | {symbol: top})):
                yield blanks

    def _extremes(self, symbol: Any) -> Iterator[dict[Any, int]]:
        """The smallest size that the guards accept, and a larger one than the example's."""
        start = self._dimensions.examples()
        low, high = self._dimensions.limits(symbol)
        usual = start[symbol]
        top = int(high) if high <= 4 * usual else 2 * usual + 1
        for candidates in (range(max(low, 1), usual), range(top, usual, -1)):
            options = (start | {symbol: size} for size in candidates[:_SIZES_TRIED])
            if sizes := next((sizes for sizes in options if self.calling.accepts(self._blanks(sizes))), None):
                yield sizes

    def sizes_near(self, fixed: Mapping[Any, int]) -> dict[Any, int] | None:
        """Sizes that the guards accept, with these symbols fixed and the others as near the example as possible."""
        start = self._dimensions.examples() | dict(fixed)
        free = [symbol for symbol in start if symbol not in fixed]
        nearby = (start | {s: size} for s in free for size in (*fixed.values(), *range(1, _SIZES_TRIED)))
        return next((sizes for sizes in (start, *nearby) if self.calling.accepts(self._blanks(sizes))), None)

    def _blanks(self, sizes: Mapping[Any, int]) -> list[Any]:
        return self.resized(sizes, device="meta")

    def resized(self, sizes: Mapping[Any, int], device: str | None = None) -> list[Any]:
        """The example, cut or repeated to these sizes."""
        flat = [value.to(device) if isinstance(value, Tensor) else value for value in self._example]
        for place in self._dimensions.dynamic:
            size, value = int(place.size.xreplace(sizes)), flat[place.position]
            if place.axis is None:
                flat[place.position] = size
            elif device is not None or not value.shape[place.axis]:
                flat[place.position] = value.new_zeros(
                    (*value.shape[: place.axis], size, *value.shape[place.axis + 1 :])
                )
            elif size != value.shape[place.axis]:
                cut = value.index_select(place.axis, torch.arange(size) % value.shape[place.axis])
                order = [stride or 1 for stride in self._example[place.position].stride()]
                flat[place.position] = with_strides(cut, dense_strides(cut.shape, order))
        return flat

    def how_to_save(self) -> str:
        entries = ", ".join(f'"{node.name}": ...' for node in self._nodes if is_tensor(node))
        call = f'safetensors.torch.save_file({{{entries}}}, "inputs/0.safetensors")'
        return f"Save eight or more typical ones, each with {call}, and pass --inputs inputs."

    def read(self, given: Inputs) -> list[Case]:
        """The user's own inputs. To read a generator more than once, call `gather_inputs` on it first."""
        gathered = gather_inputs(given)
        return [] if gathered is None else self._reader.read(gathered)

    def halved(self, cases: list[Case]) -> list[Case]:
        """A lone batch as two, if the program takes those."""
        return self._reader.halved(cases)

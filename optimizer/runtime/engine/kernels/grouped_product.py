"""Products with a weight of 8 or 4 bits, in which each group of inputs has a scale of its own."""

from dataclasses import dataclass
from typing import Any

from frostfold.runtime.engine.kernels.product import Product
from frostfold.runtime.engine.kernels.tile import Groups
from frostfold.runtime.engine.native.language import Operand
from frostfold.runtime.engine.plan.sizes import Size
from frostfold.runtime.engine.plan.views import View


@dataclass(frozen=True)
class GroupedProduct(Product):
    """The tile takes each group as one run, and scales its sums after it. There is no batch, and there are no taps."""

    groups: Groups
    #: [panel, group, column]
    scales: View
    zeros: View | None

    @property
    def weight_bytes(self) -> Size:
        return sum(view.bytes_reached for view in (self.panels, self.scales, self.zeros) if view)

    @property
    def _steps_per_load(self) -> int:
        return self.groups.steps_per_load

    @property
    def _indivisible_steps(self) -> int:
        return self.groups.size

    def _runs(self, panel: Operand, start: Operand, steps: Operand) -> dict[str, Any]:
        size = self.groups.size
        scales, zeros = (view and view.at(panel, start // size) for view in (self.scales, self.zeros))
        return {"steps": size, "runs": steps // size, "run_stride": size, "scales": scales, "zeros": zeros}

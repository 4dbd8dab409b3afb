"""The records in a report. Their fields are the JSON schema."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

SCHEMA_VERSION = 1
#: Two timings that are closer than this share are called the same.
TIMING_NOISE = 0.05


@dataclass(frozen=True)
class Value:
    """An input or output. A dynamic size is an expression in symbols, such as `2*s0`."""

    name: str
    dtype: str
    shape: list[int | str] | None

    @property
    def type(self) -> str:
        return self.dtype + ("" if self.shape is None else f"[{', '.join(map(str, self.shape))}]")


@dataclass(frozen=True)
class Cost:
    ops: int = 0
    weight_bytes: int = 0
    flops: int = 0


@dataclass(frozen=True)
class Summary:
    inputs: list[Value]
    outputs: list[Value]
    ranges: dict[str, list[int | None]]
    ops: int
    ops_by_kind: dict[str, int]
    weights: int
    weight_bytes: int
    flops: int = 0
    modules: dict[str, Cost] = field(default_factory=dict)  # each without its submodules
    mutated: list[str] = field(default_factory=list)
    fusion_groups: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Inspection(Summary):
    """The summary of a file."""

    torch_version: str | None = None
    provenance: dict[str, Any] | None = None


@dataclass(frozen=True)
class Step:
    """A node of a small graph. `inputs` are positions of earlier steps."""

    label: str
    shape: str
    inputs: tuple[int, ...]
    #: `weight` or `op` in a recipe; `kept`, `removed` or `added` around a rewrite.
    role: str


@dataclass(frozen=True)
class Rewrite:
    """A rewrite that was applied, or one that was refused, in which case `detail` says why."""

    rule: str
    node: str
    module: str
    source: str
    detail: str
    op: str = ""
    removed: list[str] = field(default_factory=list)
    #: The graph around the node before and after, for drawing only.
    scenes: tuple[tuple[Step, ...], ...] = field(default=(), repr=False, compare=False)
    #: For a refusal: what would allow the rewrite.
    cure: str = ""


@dataclass(frozen=True)
class FoldedValue:
    name: str
    module: str
    dtype: str
    shape: list[int]
    bytes: int
    sources: list[str]
    ops: list[str]
    recipe: list[Step] = field(default_factory=list)


@dataclass(frozen=True)
class Unfolded:
    """A node that reads no input and still stays in the main graph."""

    node: str
    op: str
    module: str
    source: str
    reason: str
    cure: str = ""


@dataclass(frozen=True)
class KernelChoice:
    layer: str
    layers: int
    stored: str
    loaded: str
    microseconds: dict[str, float]


@dataclass(frozen=True)
class LayerPrecision:
    """`error` is that of the outputs if only this layer changes. Calibration estimates it, and the time saved."""

    node: str
    module: str
    weight: list[int]
    precision: str
    scheme: str = ""
    error: float | None = None
    microseconds_saved: float | None = None


@dataclass(frozen=True)
class Precision:
    layers: list[LayerPrecision]
    calibration: list[str]
    held_out: list[str]


@dataclass(frozen=True)
class Verification:
    """The outcome of running two programs side by side. It is true if they agree.

    `error` is the largest difference, relative to the entry plus its tensor's typical magnitude, and `tolerance` is
    what was allowed there. After a failure, both describe the difference that failed.
    """

    passed: bool
    could_run: bool
    cases: list[str]
    error: float
    tolerance: float
    failure: str | None
    device: str = "cpu"
    #: Whether `error` is a relative L2 error, and `tolerance` its budget.
    is_budget: bool = False
    #: Under a budget, the share of rows of logits whose largest entry is the same.
    top1_agreement: float | None = None
    #: The largest rounding noise that was measured in the original, in the units of `error`. None if none was needed.
    noise: float | None = None
    #: How many integer or boolean entries differ where the value behind them is within that noise of a tie.
    ties: int = 0
    #: The made-up inputs that the original could not run: the reason for each, by label.
    skipped: dict[str, str] = field(default_factory=dict)
    #: Whether the original could run none of the inputs that were made up besides the example.
    example_only: bool = False
    #: Under a budget and on the user's inputs: the error that 99% of new inputs from the same source stay within.
    bound: float | None = None
    #: Under a budget, means over the rows of logits (in nats) and over those of embeddings.
    kl_divergence: float | None = None
    cosine_similarity: float | None = None

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class StepTiming:
    """One native kernel, with the op that it is there for, or one op that `torch` or another provider runs."""

    node: str
    module: str
    op: str
    kernel: str
    milliseconds: float
    #: Which of the machine's limits binds a native kernel, `arithmetic` or `memory`, and the share of it that is used.
    limit: str | None = None
    share: float | None = None
    #: Why the op was left to torch.
    reason: str | None = None


@dataclass(frozen=True)
class Timing:
    """Latencies are in milliseconds. `low` and `high` are the 10th and 90th percentiles."""

    name: str
    median: float
    low: float
    high: float
    calls: int
    load_seconds: float
    ops: dict[str, float]
    steps: list[StepTiming]
    #: `load`, or `stock` for stock torch.
    runner: str = "load"


@dataclass(frozen=True)
class Benchmark:
    """`speedup` is that of the last program over the first. `passed` is false if it is below `min_speedup`."""

    threads: int
    timings: list[Timing]
    processor: str = ""
    speedup: float = 1.0
    min_speedup: float | None = None
    passed: bool = True
    was_busy: bool = False


@dataclass(frozen=True)
class Speed:
    """Medians of the original in stock torch, and of the result in stock torch and through `frostfold.load`."""

    #: Of the result over the original: through `frostfold.load`, and in stock torch.
    speedup: float
    stock_speedup: float
    original_ms: float
    stock_ms: float
    loaded_ms: float
    processor: str
    #: None on a GPU.
    threads: int | None
    #: The shape of each tensor that the programs were called with.
    inputs: dict[str, list[int]]
    #: Each module's part of `original_ms` and of `loaded_ms`, without its submodules.
    modules: dict[str, list[float]]
    #: The share of `loaded_ms` that is spent in torch's own ops.
    torch_share: float
    #: Whether other work kept the threads waiting for a core, which distorts the timings.
    was_busy: bool
    next_step: str = ""

    @property
    def is_gain(self) -> bool:
        return self.speedup >= 1 + TIMING_NOISE


@dataclass(frozen=True)
class Link:
    """One node on the way from a question to its answer."""

    node: str
    op: str
    module: str
    source: str


@dataclass(frozen=True)
class Finding:
    """What becomes of one node. `trace` starts at it, and ends at what blocks or replaces it."""

    fate: str
    reason: str
    cure: str
    trace: list[Link]


@dataclass(frozen=True)
class Explanation:
    name: str
    findings: list[Finding]


@dataclass(frozen=True)
class Change:
    """`before` is None for what was added, and `after` for what was removed."""

    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Line:
    sign: str
    op: str
    module: str
    text: str
    brief: str  # without the literal arguments that did not change


@dataclass(frozen=True)
class Difference:
    identical: bool
    before: Inspection
    after: Inspection
    signature: list[Change]
    weights: list[Change]
    hunks: list[list[Line]]


@dataclass(frozen=True)
class Gate:
    name: str
    breaches: list[str]


@dataclass(frozen=True)
class Check:
    passed: bool
    gates: list[Gate]

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Exported:
    files: dict[str, int]


@dataclass(frozen=True)
class Several:
    """A record for each program of a model, by name."""

    programs: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    error: str


@dataclass(frozen=True)
class Report:
    options: dict[str, Any]
    before: Summary
    after: Summary
    constant_ops: int
    folded: list[FoldedValue]
    unfolded: list[Unfolded]
    rewrites: list[Rewrite]
    refusals: list[Rewrite]
    kernels: list[KernelChoice]
    warnings: list[str]
    precision: Precision | None = None
    verification: Verification | None = None
    files: dict[str, int] = field(default_factory=dict)
    speed: Speed | None = None
    #: Why there is no `speed`, if one was wanted.
    not_timed: str | None = None

    @property
    def rule_counts(self) -> Counter[str]:
        return Counter(rewrite.rule for rewrite in self.rewrites)

    def to_dict(self) -> dict[str, Any]:
        return to_json(self)


def to_json(record: Any) -> dict[str, Any]:
    return {"schema_version": SCHEMA_VERSION, **_plain(record)}


def _plain(item: Any) -> Any:
    """JSON has no infinity, so an unbounded error is null."""
    if is_dataclass(item):
        return {part.name: _plain(getattr(item, part.name)) for part in fields(item) if part.repr}
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return list(map(_plain, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item

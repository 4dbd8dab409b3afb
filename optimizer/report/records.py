"""The records in a report. Their fields are the JSON schema."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Value:
    """An input or output. A dynamic size is an expression in symbols, such as `2*s0`."""

    name: str
    dtype: str
    shape: list[int | str] | None


@dataclass(frozen=True)
class Summary:
    inputs: list[Value]
    outputs: list[Value]
    ranges: dict[str, list[int | None]]
    ops: int
    ops_by_kind: dict[str, int]
    weights: int
    weight_bytes: int


@dataclass(frozen=True)
class Rewrite:
    """A rewrite that was applied, or one that was refused, in which case `detail` says why."""

    rule: str
    node: str
    module: str
    source: str
    detail: str


@dataclass(frozen=True)
class FoldedValue:
    name: str
    module: str
    dtype: str
    shape: list[int]
    bytes: int
    sources: list[str]
    ops: list[str]


@dataclass(frozen=True)
class Unfolded:
    """A node that reads no input and still stays in the main graph."""

    node: str
    op: str
    module: str
    source: str
    reason: str


@dataclass(frozen=True)
class KernelChoice:
    layer: str
    layers: int
    stored: str
    loaded: str
    microseconds: dict[str, float]


@dataclass(frozen=True)
class Verification:
    passed: bool
    could_run: bool
    cases: list[str]
    error: float
    tolerance: float
    failure: str | None

    def __bool__(self) -> bool:
        return self.passed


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


@dataclass(frozen=True)
class Benchmark:
    threads: int
    timings: list[Timing]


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
    verification: Verification | None = None
    files: dict[str, int] = field(default_factory=dict)

    @property
    def rule_counts(self) -> Counter[str]:
        return Counter(rewrite.rule for rewrite in self.rewrites)

    def to_dict(self) -> dict[str, Any]:
        return to_json(self)


def to_json(record: Any) -> dict[str, Any]:
    """JSON has no infinity, so an unbounded error is null."""

    def finite(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: None if isinstance(value, float) and math.isinf(value) else value for key, value in pairs}

    return {"schema_version": SCHEMA_VERSION} | asdict(record, dict_factory=finite)

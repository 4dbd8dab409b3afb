"""Boils records down to what a person reads. The terminal, Markdown and HTML views all start from here."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from frostfold.common.grouping import grouped as grouped
from frostfold.common.sizes import format_flops, format_size
from frostfold.common.weight_names import unfolded_name
from frostfold.report.advice import REASONS
from frostfold.report.records import Cost, FoldedValue, LayerPrecision, Report, Rewrite, Speed, Summary, Verification

_Item = TypeVar("_Item")
_MOST_MODULES = 12
_FEW_GROUPS = 24
_LEAST_SHARE = 0.1  # of any cost, for a module to be opened


@dataclass(frozen=True)
class Measure:
    title: str
    field: str
    format: Callable[[int], str]

    def of(self, record: Summary | Cost) -> int:
        return int(getattr(record, self.field))

    def across(self, costs: Iterable[Cost]) -> str:
        """`12 → 8`, or one figure if it reads the same."""
        return " → ".join(dict.fromkeys(self.format(self.of(cost)) for cost in costs))


OPS = Measure("Ops", "ops", "{:,}".format)
BYTES = Measure("Weight bytes", "weight_bytes", format_size)
FLOPS = Measure("FLOPs", "flops", format_flops)
COSTS = (OPS, BYTES, FLOPS)
TOTALS = (OPS, Measure("Weights", "weights", "{:,}".format), BYTES, FLOPS)


@dataclass(frozen=True)
class ModuleRow:
    name: str
    copies: int
    costs: list[Cost]  # one for each program
    members: list[str]


@dataclass(frozen=True)
class NearMiss:
    what: str
    module: str
    source: str
    reason: str
    cure: str
    copies: int


@dataclass(frozen=True)
class PrecisionRow:
    name: str
    copies: int
    precision: str
    error: str
    saved: str


def printable(text: object) -> str:
    """Control characters from a model are shown, never obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def times(count: int) -> str:
    return f" x{count}" if count > 1 else ""


def change(before: int, after: int) -> str:
    if before == after:
        return ""
    if not before:
        return "new"
    return f"{after / before - 1:+.1%}" if abs(after - before) * 2000 >= before else "<0.1%"


def size_range(limits: list[int | None]) -> str:
    low, high = limits
    return f"{low or 0} or more" if high is None else f"{low or 0} to {high}"


def any_layer(name: str) -> str:
    """The name with its layer numbers starred."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _any_number(name: str) -> str:
    return re.sub(r"\d+(?![^.])", "*", name)


def shared_name(names: Iterable[str]) -> str:
    """One name for names that differ only in layer numbers."""

    def shared(parts: tuple[str, ...]) -> str:
        patterns = set(parts) if len(set(parts)) == 1 else set(map(_any_number, parts))
        return patterns.pop() if len(patterns) == 1 else "*"

    return ".".join(map(shared, zip(*(name.split(".") for name in names), strict=False)))


def short_name(name: str) -> str:
    """A weight's name from its last named module on, for where the rest goes without saying."""
    parts = name.split(".")
    named = [position for position, part in enumerate(parts[:-1]) if not part.isdigit() and part != "*"]
    return ".".join(parts[max(named, default=0) :])


def by_layer(
    items: Iterable[_Item], name: Callable[[_Item], str], kind: Callable[[_Item], Hashable], few: int = _FEW_GROUPS
) -> list[list[_Item]]:
    """Items of one kind whose names differ only in layer numbers.

    If that leaves more than `few` groups, a number that ends a word counts too, as in `block2.layer12.norm1`.
    """
    items = list(items)
    groups = grouped(items, lambda item: (kind(item), any_layer(name(item))))
    return groups if len(groups) <= few else grouped(items, lambda item: (kind(item), _any_number(name(item))))


def changed_ops(before: Summary, after: Summary) -> list[tuple[str, int, int]]:
    """The largest change first."""
    old, new = Counter(before.ops_by_kind), Counter(after.ops_by_kind)
    rows = ((op, old[op], new[op]) for op in old | new if old[op] != new[op])
    return sorted(rows, key=lambda row: -abs(row[1] - row[2]))


def rule_counts(report: Report) -> list[tuple[str, int]]:
    folding = [("constant folding", len(report.folded))] if report.folded else []
    return folding + report.rule_counts.most_common()


def by_module(*summaries: Summary, everything: bool = False) -> list[ModuleRow]:
    """Opens the costliest modules while the rows fit. Repeated layers share a row."""
    names = dict.fromkeys(name for summary in summaries for name in summary.modules)
    most, least = (len(names), 0.0) if everything else (_MOST_MODULES, _LEAST_SHARE)
    parents = {any_layer(name[: dot.start()]) for name in names for dot in re.finditer(r"\.", name)}

    def row(depth: int, members: list[str]) -> ModuleRow:
        heads = dict.fromkeys(".".join(name.split(".")[:depth]) for name in members)
        costs = [[summary.modules.get(name, Cost()) for name in members] for summary in summaries]
        sums = [Cost(*(sum(map(measure.of, parts)) for measure in COSTS)) for parts in costs]
        is_remainder = members[0].count(".") + 1 < depth and any_layer(members[0]) in parents
        name = f"{shared_name(heads)} (own)" if is_remainder else shared_name(heads)
        return ModuleRow(name or "(top level)", len(heads), sums, members)

    def share(group: tuple[int, list[str]]) -> float:
        pairs = zip(row(*group).costs, summaries, strict=True)
        return max(measure.of(cost) / (measure.of(whole) or 1) for cost, whole in pairs for measure in COSTS)

    def opened(depth: int, members: list[str]) -> list[tuple[int, list[str]]]:
        parts = grouped(members, lambda name: tuple(any_layer(name).split(".")[: depth + 1]))
        parts.sort(key=lambda part: bool(part[0]) and part[0].count(".") >= depth)
        return [(depth + 1, part) for part in parts]

    groups = opened(0, list(names))
    pending = list(groups)
    while pending:
        group = depth, members = max(pending, key=share)
        pending.remove(group)
        # The numbered parts of a Sequential are not copies of one layer.
        has_named_parts = any(not part.isdigit() for name in members for part in name.split(".")[depth:])
        if has_named_parts and share(group) >= least and len(groups) - 1 + len(parts := opened(*group)) <= most:
            position = groups.index(group)
            groups[position : position + 1] = parts
            pending += parts
    if len(groups) <= most:
        return [row(*group) for group in groups]
    rest = sorted(groups, key=share, reverse=True)[most - 1 :]
    others = replace(row(0, [name for _, members in rest for name in members]), name=f"({len(rest)} others)")
    return [*(row(*group) for group in groups if group not in rest), others]


def module_times(speed: Speed, row: ModuleRow) -> list[float]:
    """Milliseconds before and after."""
    times = [speed.modules[name] for name in row.members if name in speed.modules]
    return [sum(before for before, _ in times), sum(after for _, after in times)]


def folded_groups(report: Report) -> list[list[FoldedValue]]:
    """Values that are made the same way in repeated layers."""

    def recipe(value: FoldedValue) -> Hashable:
        return tuple((_any_number(step.label), step.inputs) for step in value.recipe)

    return by_layer(report.folded, lambda value: unfolded_name(value.name), recipe)


def group_name(values: list[FoldedValue]) -> str:
    names = [value.name for value in values]
    return shared_name(names) if len(set(map(_any_number, names))) == 1 else names[0]


def rewrite_groups(report: Report) -> list[list[Rewrite]]:
    """Rewrites that one rule made at one line of the source, in repeated layers."""
    return by_layer(report.rewrites, lambda each: each.module, lambda each: (each.rule, each.op, each.source))


def near_misses(report: Report) -> list[NearMiss]:
    misses = [(node.module, node.op, node.source, REASONS[node.reason][0], node.cure) for node in report.unfolded]
    misses += [(no.module, f"{no.rule} at {no.op}", no.source, no.detail, no.cure) for no in report.refusals]
    near = []
    for group in by_layer(misses, lambda miss: miss[0], lambda miss: miss[1:]):
        _, what, source, reason, cure = group[0]
        near.append(NearMiss(what, shared_name(miss[0] for miss in group), source, reason, cure, len(group)))
    return near


def precision_rows(report: Report, *, everything: bool = False) -> list[PrecisionRow]:
    """Repeated layers of one precision share a row, and their errors add up as squares.

    With `everything`, schemes are named, and each layer that was measured has a row of its own.
    """

    def row(layers: list[LayerPrecision]) -> PrecisionRow:
        errors = [layer.error for layer in layers if layer.error]
        saved = sum(layer.microseconds_saved or 0 for layer in layers)
        return PrecisionRow(
            shared_name(layer.module or layer.node for layer in layers),
            len(layers),
            " ".join([layers[0].precision, *(f"({layer.scheme})" for layer in layers if everything and layer.scheme)]),
            f"{math.hypot(*errors):.1e}" if errors else "",
            f"{saved / 1e3:.2f} ms" if saved else "",
        )

    def kind(layer: LayerPrecision) -> Hashable:
        return (layer.precision, layer.scheme, layer.error and layer.node) if everything else layer.precision

    layers = report.precision.layers if report.precision else []
    return list(map(row, by_layer(layers, lambda layer: layer.module or layer.node, kind)))


def is_measured(rows: list[PrecisionRow]) -> bool:
    """Whether they have errors and savings to show."""
    return any(row.error or row.saved for row in rows)


def verdict(verification: Verification | None) -> tuple[str, str]:
    """A headline, and the rest of its sentence."""
    if verification is None:
        return "Not verified", "."
    if not verification.passed:
        headline = "Different" if verification.could_run else "Cannot verify"
        return headline, f": {verification.failure}"
    calls = f"{counted(len(verification.cases), 'call')} on {verification.device}"
    if verification.is_budget:
        headline = f"Within budget: error {verification.error:.2g} of {verification.tolerance:g}"
        rest = f" on {calls}{_costs(verification)}"
    else:
        headline, rest = "Verified", f" by {calls}: {_agreement(verification)}"
    if verification.example_only:
        rest += ". Only the example could be run, so pass --inputs to try more"
    return headline, rest


def _costs(verification: Verification) -> str:
    figures = (
        ("; 99% of new inputs within {:.2g}", verification.bound),
        ("; top-1 agreement {:.1%}", verification.top1_agreement),
        (", KL divergence {:.2g}", verification.kl_divergence),
        ("; cosine similarity {:.5f}", verification.cosine_similarity),
    )
    return "".join(text.format(value) for text, value in figures if value is not None)


def _agreement(verification: Verification) -> str:
    findings = []
    if verification.error:
        findings.append(f"largest error {verification.error:.1e} (tolerance {verification.tolerance:.1e})")
    if verification.ties:
        findings.append(f"{counted(verification.ties, 'near tie')} fell the other way")
    return ", ".join(findings) or "identical"


def as_flags(options: dict[str, Any]) -> str:
    """Recorded options, as they would be typed."""
    flags = []
    for name, given in options.items():
        if isinstance(given, dict):
            given = [f"{key}={','.join(map(str, _listed(value)))}" for key, value in given.items()]
        for value in _listed(given):
            if value is not None and value is not False:
                flags.append(f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}"))
    return " ".join(flags)


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]

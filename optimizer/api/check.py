"""`check`: the gates that a CI job holds a file to. Torch is imported only for those that need it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

from frostfold.common.errors import UnusableInput
from frostfold.common.option_sets import CheckOptions, OneOrMore, parse_options
from frostfold.common.options import Options, StrPath, as_tuple
from frostfold.common.sizes import format_size, parse_size
from frostfold.common.version import VERSION
from frostfold.files.container import open_archive
from frostfold.files.mapping import releasing_files
from frostfold.files.models import programs
from frostfold.files.provenance import Provenance
from frostfold.files.raw_weights import RawWeights
from frostfold.inspection.listing import Listing, Op
from frostfold.inspection.op_names import resolve_op
from frostfold.inspection.spellings import spellings
from frostfold.report import digest
from frostfold.report.records import Check, Gate

# The options with which a run leaves work undone.
_RESTRAINTS = ("exact", "skip", "keep", "max_growth")


@dataclass(frozen=True)
class _Part:
    """One program of the model."""

    name: str
    path: Path
    ops: list[Op]
    recorded: Provenance
    files: list[Path]


@releasing_files()
def check(
    source: StrPath,
    *,
    frozen: bool = False,
    forbid: OneOrMore[str] = None,
    max_size: int | str | None = None,
    max_ops: int | None = None,
    **options: Unpack[CheckOptions],
) -> Check:
    """The result is true if every gate passes. `options` are those of `optimize` that `frozen` is judged under."""
    chosen, forbidden = parse_options(options, CheckOptions), as_tuple(forbid or ())
    if not (frozen or forbidden) and max_size is None and max_ops is None:
        raise UnusableInput("There is nothing to check. Pass --frozen, --forbid, --max-size or --max-ops.")
    if not frozen and chosen.steers_folding:
        raise UnusableInput("The options that steer folding need --frozen.")
    parts = [_open(name, path) for name, path in programs(source).items()]
    ops = [op for part in parts for op in part.ops]
    size = sum(path.stat().st_size for path in {file for part in parts for file in part.files})

    def gate(flag: str, breaches: Callable[[_Part], list[str]]) -> Gate:
        return Gate(
            flag, [f"{p.name}: {breach}" if len(parts) > 1 else breach for p in parts for breach in breaches(p)]
        )

    present = {name for op in ops for name in spellings(op)}
    gates = [
        gate(f"--forbid {typed}", partial(_uses, resolve_op(typed, present, chosen.imports))) for typed in forbidden
    ]
    if max_size is not None:
        excess = size - parse_size(max_size)
        breach = f"the program takes {format_size(size)}, which is {format_size(excess)} too much"
        gates.append(Gate(f"--max-size {max_size}", [breach] if excess > 0 else []))
    if max_ops is not None:
        breach = f"the program has {digest.counted(len(ops), 'op')}, which is {len(ops) - max_ops:,} too many"
        gates.append(Gate(f"--max-ops {max_ops}", [breach] if len(ops) > max_ops else []))
    if frozen:
        gates.insert(0, gate("--frozen", partial(_left_to_fold, options, chosen)))
    return Check(not any(gate.breaches for gate in gates), gates)


def _open(name: str, path: Path) -> _Part:
    with open_archive(path) as archive:
        (raw := RawWeights(archive)).require_intact()
        files = [file for file in (archive.path, raw.sidecar) if file]
        return _Part(name, path, Listing(archive.document["graph_module"]).ops, archive.provenance, files)


def _uses(name: str, part: _Part) -> list[str]:
    found = (op for op in part.ops if name in spellings(op))
    uses = []
    for group in digest.by_layer(found, lambda op: op.module, lambda op: op.kind, few=6):
        module = digest.shared_name(op.module for op in group)
        uses.append(f"{group[0].kind}{digest.times(len(group))} in {module or 'the top level'}")
    return uses


def _was_finished_by_another_release(recorded: Provenance, chosen: Options) -> bool:
    """That release ran its rules to the end under these same options. What ours would add is no fault of the file."""
    if recorded.version is None or (recorded.version == VERSION and recorded.rules is not None):
        return False
    asks_for_more = chosen.rules or chosen.imports or chosen.target not in (Options().target, recorded.target)
    asked = chosen.recorded()
    return not asks_for_more and all(recorded.options.get(name) == asked[name] for name in _RESTRAINTS)


def _left_to_fold(options: CheckOptions, chosen: Options, part: _Part) -> list[str]:
    if _was_finished_by_another_release(part.recorded, chosen):
        return []
    from frostfold.api.preview import preview

    skipped = [*as_tuple(options.get("skip") or ()), *_not_held_against(part.recorded)]
    judged: CheckOptions = {**options, "skip": skipped}
    report = preview(part.path, **judged)
    groups = digest.folded_groups(report)
    left = [f"would fold {digest.group_name(group)}{digest.times(len(group))}" for group in groups]
    return left + [f"would apply {rule}{digest.times(count)}" for rule, count in report.rule_counts.most_common()]


def _not_held_against(recorded: Provenance) -> list[str]:
    """The rules that the run which wrote a file had no means to finish with."""
    from frostfold import targets
    from frostfold.rewriting import rules
    from frostfold.rewriting.passes import deduplicate

    if recorded.version is None:
        return []
    if recorded.rules is None:
        unknown = list(rules.NOT_IN_FIRST_RELEASE)
    else:
        unknown = [name for name in rules.NAMES if name not in recorded.rules]
    # Large folded values are written one at a time, so no run ever holds two of them to compare.
    unknown.append(deduplicate.NAME)
    if "precision" in recorded.options:
        # Casts can make siblings of layers, but each has by then been given a precision of its own.
        unknown += [rule.name for rule in rules.MERGES]
    return [*unknown, *targets.timed_rules(recorded.target)]

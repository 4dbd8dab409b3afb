"""`inspect --why`: what becomes of a node, weight or module, and what stands in the way of folding it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Unpack

from torch.fx import Node

from frostfold.analysis import ops
from frostfold.analysis.constants import Constants, Reason
from frostfold.analysis.effects import Effects
from frostfold.api.prepare import prepare
from frostfold.common.errors import UnusableInput, suggestion
from frostfold.common.option_sets import WhyOptions
from frostfold.files.mapping import releasing_files
from frostfold.folding.partition import why_not_stored
from frostfold.graph.dimensions import Dimensions
from frostfold.graph.nodes import ancestors, is_getitem, is_tensor, module_path, source_line, walk
from frostfold.graph.program import Program
from frostfold.pipeline.planning import Plan, Planner
from frostfold.pipeline.summarize import cure_for
from frostfold.report.advice import REASONS
from frostfold.report.records import Explanation, Finding, Link
from frostfold.rewriting.journal import Journal
from frostfold.rewriting.passes.in_place import make_functional
from frostfold.rewriting.passes.keep import matches, names_of
from frostfold.rewriting.snapshots import kind_of
from frostfold.serialization.sources import Source, open_source


@releasing_files()
def why(source: Source, name: str, **options: Unpack[WhyOptions]) -> Explanation:
    """`name` is what `keep` takes: a node, weight or module, or a glob. Options are those of `optimize`."""
    chosen = prepare(options, WhyOptions)
    original = open_source(source, chosen)
    known = _names(original)
    renamed = _make_names_unique(original)
    chosen.progress("Rewriting")
    planned = Planner(original, chosen).plan(Journal(chosen.skip))
    old = {node.name for node in known}
    made = {node: names for node, names in _names(planned.folded.program).items() if node.name not in old}

    asked, asked_new = _matching(known, name), _matching(made, name)
    if not (asked or asked_new):
        hint = suggestion(name, {one for names in known.values() for one in names})
        raise UnusableInput(f"--why '{name}' matches no weight, module or node.{hint}")
    fates = _Fates(original, renamed, planned)
    findings = [finding for node in asked or asked_new for finding in fates.of(node)]
    if asked:
        # What a rewrite put in a node's place may have been refused a further one.
        origins = set(map(_origin, asked))
        heirs = (node for node in made if node in asked_new or (all(_origin(node)) and _origin(node) in origins))
        findings += [finding for node in heirs for finding in fates.refusals(node)]
    return Explanation(name, findings)


def _names(program: Program) -> dict[Node, set[str]]:
    weights = program.weights
    nodes = (node for node in walk(program.graph) if node.op == "call_function" or node in program.inputs)
    return {node: {node.name} if is_getitem(node) else names_of(node, weights.get(node)) for node in nodes}


def _matching(known: dict[Node, set[str]], pattern: str) -> list[Node]:
    return [node for node, names in known.items() if any(matches(name, pattern) for name in names)]


def _origin(node: Node) -> tuple[str, str]:
    return module_path(node), source_line(node)


def _make_names_unique(program: Program) -> dict[str, str]:
    """A subgraph may reuse names, which inlining would then change. Returns the old name for each new one."""
    taken, renamed = {node.name for node in program.graph.nodes}, {}
    for position, node in enumerate(walk(program.graph)):
        if node.graph is not program.graph and node.op == "call_function" and node.name in taken:
            unique = f"{node.name}_inner{position}"
            renamed[unique], node.name = node.name, unique
        taken.add(node.name)
    return renamed


class _Fates:
    """Follows the original's nodes into the plan by name, which a graph never gives out twice."""

    def __init__(self, original: Program, renamed: dict[str, str], planned: Plan) -> None:
        self._renamed = renamed
        folded, self._report = planned.folded, planned.report
        self._program = program = folded.program
        # The plan ends by letting ops overwrite temporaries, and those writes blocked nothing.
        make_functional(program)
        self._dimensions = Dimensions(program)
        self._reasons = Constants(program, Effects(program)).reasons
        self._staying = {node.name: node for node in walk(program.graph) if node.op == "call_function"}
        self._staying |= {node.name: node for node in program.graph.nodes}
        self._weights = program.weights | original.weights
        self._inputs = {*program.user_inputs, *original.user_inputs}
        self._folded_into = defaultdict(list)
        for weight, producers in zip(folded.folded_weights, folded.producers_of_each(), strict=True):
            for node in producers:
                self._folded_into[node.name].append(self._weights[weight])
        self._folded_weights = set(folded.folded_weights)
        self._removed_by = {name: entry for entry in self._report.rewrites for name in (entry.node, *entry.removed)}
        self._link = cache(self._link_to)
        self._refused = defaultdict(list)
        for refusal in self._report.refusals:
            self._refused[refusal.node].append(refusal)
        #: The next node on the shortest way to where each node's reason starts.
        self._towards: dict[Node, Node] = {}
        distances: Counter[Node] = Counter()
        for node, reason in self._reasons.items():
            if earlier := [source for source in node.all_input_nodes if reason and self._reasons[source] is reason]:
                nearest = self._towards[node] = min(earlier, key=distances.__getitem__)
                distances[node] = distances[nearest] + 1

    def of(self, node: Node) -> Iterator[Finding]:
        start = self._link(node)
        if node in self._folded_weights:
            yield Finding("folds", "it is computed once, and stored", "", [start])
        elif staying := self._staying.get(node.name):
            yield from self._why_it_stays(staying, start)
        elif weights := self._folded_into.get(node.name):
            others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
            yield Finding("folds", f"it becomes part of {weights[0]}{others}", "", [start])
        elif entry := self._removed_by.get(node.name):
            trace = [start]
            if entry.node != node.name:
                trace.append(Link(self._renamed.get(entry.node, entry.node), entry.op, entry.module, entry.source))
            yield Finding("rewritten", f"{entry.rule} applies", "", trace)
        else:
            yield Finding("removed", "nothing reads it after the rewrites", "", [start])

    def refusals(self, node: Node) -> list[Finding]:
        return [
            Finding("stays", f"{no.rule} is refused: {no.detail}", no.cure, [self._link(node)])
            for no in self._refused[node.name]
        ]

    def _why_it_stays(self, node: Node, start: Link) -> Iterator[Finding]:
        yield from (refusals := self.refusals(node))
        if node not in self._reasons:
            yield Finding("stays", "it runs inside a branch, loop or region that stays", "", [start])
        elif self._reasons[node] is Reason.INPUT:
            # An op on inputs could still be rewritten, were its other operands constant.
            operands = filter(is_tensor, node.all_input_nodes)
            blocked = [source for source in operands if self._reasons[source] not in (None, Reason.INPUT)]
            for source in blocked:
                cause = self._blocked(source, self._link(source))
                yield Finding(
                    "stays", f"an operand cannot fold, since {cause.reason}", cause.cure, [start, *cause.trace]
                )
            if not (refusals or blocked):
                yield self._blocked(node, start)
        elif node.op == "placeholder" and self._reasons[node] is None:
            yield Finding("stays", "it is a weight that is read as it is stored", "", [start])
        else:
            yield self._blocked(node, start)

    def _blocked(self, node: Node, start: Link) -> Finding:
        reason = self._reasons[node] or why_not_stored(node)
        path = [node]
        while path[-1] in self._towards:
            path.append(self._towards[path[-1]])
        if reason is Reason.MUTATED:
            path = path + self._writer(path[-1])
        elif reason is Reason.SYMBOLIC:
            path = path + [source for source in path[-1].all_input_nodes if source in self._inputs][:1]
        cure = cure_for(node, reason, self._dimensions)
        return Finding("stays", REASONS[reason][0], cure, [start, *map(self._link, path[1:])])

    def _writer(self, value: Node) -> list[Node]:
        """The first node that writes its storage, if there is one."""
        writes = [self._writes[base] for base in ops.storage_of(value) if base in self._writes]
        return [min(writes)[1]] if writes else []

    @cached_property
    def _writes(self) -> dict[Node, tuple[int, Node]]:
        """For each value that is written, the position of its first writer, and that writer."""
        in_place = ((ops.written_inputs(node), node) for node in self._program.graph.nodes)
        written_back = (([target], new) for target, new in self._program.written_back().items())
        first: dict[Node, tuple[int, Node]] = {}
        for position, (targets, writer) in enumerate((*in_place, *written_back)):
            for node in ancestors(targets, lambda node: [] if node in first else ops.aliased_inputs(node)):
                first.setdefault(node, (position, writer))
        return first

    def _link_to(self, node: Node) -> Link:
        if node in self._weights:
            return Link(self._weights[node], "weight", "", "")
        op = "input" if node in self._inputs else kind_of(node)
        return Link(self._renamed.get(node.name, node.name), op, module_path(node), source_line(node))

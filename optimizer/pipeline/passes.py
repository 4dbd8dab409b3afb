"""The pipeline. `PASSES`, at the end, is all that happens to a graph, in order."""

from itertools import accumulate, pairwise

from frostfold.analysis.constants import Constants
from frostfold.analysis.effects import Effects
from frostfold.folding.fold import fold
from frostfold.folding.partition import split
from frostfold.pipeline.compilation import Compilation
from frostfold.pipeline.pass_manager import Pass, Repeat
from frostfold.precision.layers import fp32_layers
from frostfold.rewriting import rules
from frostfold.rewriting.driver import run_to_fixed_point
from frostfold.rewriting.passes import (
    control_flow,
    deduplicate,
    grouping,
    identities,
    in_place,
    keep,
    known_sizes,
    pin,
    regions,
    strides,
)
from frostfold.rewriting.rules import attention_options, cleanup
from frostfold.serialization.writer import gather_shared_state
from frostfold.targets.dtype_guards import guard_input_dtypes


def _mark_kept(c: Compilation) -> bool:
    keep.mark_kept(c.program, c.options.keep)
    return bool(c.options.keep)


def _pin(c: Compilation) -> bool:
    if c.options.pin:
        pin.pin(c.program, pin.resolve_pins(c.program, c.options.pin))
    return bool(c.options.pin)


def _take_constant_branches(c: Compilation) -> None:
    while control_flow.take_constant_branches(c.program, c.journal, c.evaluator):
        regions.inline_regions(c.program, c.journal)


def _correct_strides(c: Compilation) -> bool:
    strides.correct_strides(c.program)
    return True


def _erase_dead_code(c: Compilation) -> None:
    c.rewriter.erase_dead_code(rules.DEAD_CODE)


def _apply_rules(c: Compilation) -> None:
    """Each stage runs together with those before it. Pooling equal constants can then give the rules more to do."""
    stages = list(accumulate([*rules.stages(c.options.rules), *c.target.stages()]))
    for earlier, stage in pairwise([(), *stages]):
        run_to_fixed_point(c.rewriter, stage, at_rest=earlier)
    while deduplicate.pool_equal_values(c.rewriter):
        if not run_to_fixed_point(c.rewriter, stages[-1]):
            break


def _guard_dtypes(c: Compilation) -> bool:
    """This comes before lowering, since a dtype that is checked can allow rewrites that were refused."""
    if not c.guards_dtypes:
        return False
    return guard_input_dtypes(c.rewriter, {layer.node for layer in fp32_layers(c.rewriter)})


def _choose_precision(c: Compilation) -> bool:
    if c.precision:
        c.conversion = c.precision.choose(c.rewriter)
    return c.precision is not None


def _lower_precision(c: Compilation) -> None:
    if c.precision and c.conversion:
        c.precision_record = c.precision.record(c.conversion.apply(c.rewriter))


def _lower_to_target(c: Compilation) -> None:
    c.kernels = c.target.lower(c.rewriter)


def _tidy_lowered(c: Compilation) -> None:
    """Lowering changes the layouts that attention gets, and makes new constants, of which some may be equal."""
    if c.changed_by & {"lower-precision", "lower-to-target"}:
        run_to_fixed_point(c.rewriter, (attention_options.lay_out_operands, cleanup.reuse_equal_node))
        deduplicate.pool_equal_values(c.rewriter)


def _fold(c: Compilation) -> bool:
    effects = Effects(c.program)
    c.partition = split(c.program, Constants(c.program, effects), c.byte_limit)
    c.folded = fold(c.program, effects, c.partition, c.evaluator)
    c.state = effects.volatile.intersection(c.program.weights)
    gather_shared_state(c.program, c.state)
    return True


def _fuse(c: Compilation) -> bool:
    for kind, names in c.options.fuse.items():
        grouping.group(c.program, grouping.accepting(names), kind)
    return bool(c.options.fuse)


def _finish_target(c: Compilation) -> bool:
    c.target.finish(c.program, c.state)
    return True


#: These bring the graph into the form that rules expect: flat, functional, and with each constant in one place.
NORMALIZE = (
    Pass("inline-regions", lambda c: regions.inline_regions(c.program, c.journal)),
    Pass("take-constant-branches", _take_constant_branches),
    Pass("resolve-constant-sizes", lambda c: known_sizes.resolve_constant_sizes(c.program, c.journal, c.evaluator)),
    Pass("remove-identities", lambda c: identities.remove_identities(c.program, c.journal)),
    Pass("make-functional", lambda c: in_place.make_functional(c.program)),
    Pass("lift-constants", lambda c: control_flow.lift_constants(c.program, c.journal)),
    Pass("pool-tied-weights", lambda c: deduplicate.pool_tied_weights(c.program, c.journal)),
)
ERASE_DEAD_CODE = Pass("erase-dead-code", _erase_dead_code, uses_rewriter=True)
APPLY_RULES = Pass("apply-rules", _apply_rules, uses_rewriter=True)
GUARD_DTYPES = Pass("guard-dtypes", _guard_dtypes)

#: After these the program is still in its own precision, and has no target's kernels. `observe` stops here.
REWRITING = (
    Pass("keep", _mark_kept),
    Pass("pin", _pin),
    *NORMALIZE,
    Pass("correct-strides", _correct_strides),
    # The rules may remove the reader that kept an op in place, or make a condition constant.
    Repeat((ERASE_DEAD_CODE, APPLY_RULES, ERASE_DEAD_CODE), while_changed_by=(*NORMALIZE, GUARD_DTYPES)),
)

PASSES = (
    *REWRITING,
    Pass("choose-precision", _choose_precision),
    Pass("lower-precision", _lower_precision, uses_rewriter=True),
    Pass("lower-to-target", _lower_to_target, uses_rewriter=True),
    Pass("tidy-lowered", _tidy_lowered, uses_rewriter=True),
    Pass("fold", _fold),
    Pass("fuse", _fuse),
    Pass("finish-target", _finish_target),
)

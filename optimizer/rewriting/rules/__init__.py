"""The portable rules, and the order in which they run."""

from frostfold.rewriting.passes import control_flow, deduplicate, identities, known_sizes, regions
from frostfold.rewriting.rule import Rule
from frostfold.rewriting.rules import (
    activations,
    attention,
    attention_options,
    batch_norm,
    binary_folding,
    cleanup,
    linear_fusion,
    norms,
    quantized_activations,
    quantized_weights,
    reparameterize,
    siblings,
    unread_work,
    views,
)

DEAD_CODE = "dead-code"
CLEANUP = (*cleanup.RULES, *views.RULES)

# Each stage runs to a fixed point together with those before it. An earlier one would lose its patterns to a later one.
STAGES: tuple[tuple[Rule, ...], ...] = (
    CLEANUP,
    (*quantized_weights.RULES, quantized_activations.spell_out_dequantize),
    (*linear_fusion.RULES, quantized_activations.spell_out_the_rest),
    (*activations.RULES, *norms.RULES, *attention.RULES, attention_options.drop_mask),
    (*binary_folding.INTO_PRECEDING, *reparameterize.RULES, *unread_work.RULES),
    binary_folding.INTO_FOLLOWING,
    (siblings.view_before_split, *batch_norm.RULES, attention_options.lay_out_operands),
)
#: The last stage of the portable target. Other targets decide for themselves which merges pay.
MERGES = (siblings.merge_siblings,)


def stages(custom: tuple[Rule, ...]) -> list[tuple[Rule, ...]]:
    """A user's rules see the cleaned-up graph, before ours can take their patterns apart."""
    return [STAGES[0], *([custom] if custom else []), *STAGES[1:]]


_PASSES = (
    regions.NAME,
    identities.DROPOUT,
    identities.IDENTITY,
    identities.ASSERT,
    control_flow.BRANCH,
    control_flow.LIFT,
    known_sizes.NAME,
    deduplicate.NAME,
    DEAD_CODE,
)
NAMES = tuple(dict.fromkeys([*_PASSES, *(rule.name for stage in (*STAGES, MERGES) for rule in stage)]))
#: The rules that were unknown to any release that did not yet record its rules in a file.
NOT_IN_FIRST_RELEASE = (
    views.spell_out_type.name,
    known_sizes.NAME,
    batch_norm.batch_norm_to_affine.name,
    attention_options.lay_out_operands.name,
    quantized_weights.NAME,
    quantized_activations.NAME,
)

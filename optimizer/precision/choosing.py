"""Gives each layer a format: the one that was asked for, or the one that `auto` finds best."""

import math
from collections.abc import Callable, Mapping, Sequence

from frostfold.analysis.steps import step_after
from frostfold.graph.nodes import shape
from frostfold.precision import search
from frostfold.precision.conversion import Choice
from frostfold.precision.costs import Processor, Rates, fp32_rates, microseconds
from frostfold.precision.format import FP32, Format
from frostfold.precision.layers import fp32_layers, fp32_tables, is_depthwise, shares_weight
from frostfold.precision.trials import Trials
from frostfold.rewriting.rewriter import Rewriter
from frostfold.verification.margin import error_bound

# The share of a layer's time that a step down must save, since the times are only estimates.
_LEAST_SAVING = 0.1
# A layer goes to the finer format if each of its weights does this many times the average harm. At most this share do.
_SENSITIVE, _MOST_SENSITIVE = 3.0, 0.1
# `auto` weighs layers on all inputs, since one touchy input can decide the bound. Here less depends on it.
_CASES_FOR_ONE_FORMAT = 4


def one_format(g: Rewriter, wanted: Format) -> dict[str, Format]:
    """For every layer and table."""
    finer = wanted.finer or wanted
    layers = {layer.node.name: wanted if wanted.suits(layer) else finer for layer in fp32_layers(g)}
    return layers | {node.name: finer for node in fp32_tables(g)}


class Chooser:
    """Chooses with the help of calibration."""

    def __init__(self, trials: Trials, processor: Processor | None, progress: Callable[[str], None]) -> None:
        self._trials, self._processor, self._progress = trials, processor, progress

    def fitted(self, g: Rewriter, wanted: Format) -> dict[str, Choice | None]:
        """One format for all, but the finer one for the most sensitive layers."""
        formats, specimens = one_format(g, wanted), self._trials.specimens
        tried = [name for name in specimens if formats.get(name) is wanted and wanted.suits(specimens[name].layer)]
        errors = self._trials.errors_alone({name: [wanted] for name in tried}, _CASES_FOR_ONE_FORMAT)
        if wanted.finer:
            formats |= dict.fromkeys(self._most_sensitive(errors, wanted), wanted.finer)
        return {
            name: self._choice(name, each, errors) if name in tried else Choice(each) for name, each in formats.items()
        }

    def _most_sensitive(self, errors: Mapping[str, Mapping[str, float]], wanted: Format) -> list[str]:
        layers = {name: self._trials.specimens[name].layer for name in errors}
        counts = {name: math.prod(shape(layer.weight)) for name, layer in layers.items()}
        harm = {name: errors[name].get(wanted.name, 0.0) ** 2 for name in errors if not shares_weight(layers[name])}
        total, chosen = sum(counts.values()), []
        room, harm_left = _MOST_SENSITIVE * total, sum(harm.values())
        for name in sorted(harm, key=lambda name: -harm[name] / counts[name]):
            if counts[name] <= room and harm[name] / counts[name] > _SENSITIVE * harm_left / total:
                chosen.append(name)
                room, harm_left, total = room - counts[name], harm_left - harm[name], total - counts[name]
        return chosen

    def fastest(self, g: Rewriter, formats: Sequence[Format], aim: float) -> dict[str, Choice | None]:
        """The least time for which nearly all inputs stay within `aim`."""
        by_name = {each.name: each for each in formats}
        layers = (layer for layer in fp32_layers(g) if not is_depthwise(layer))
        names = (layer.node.name for layer in layers if not step_after(layer.node, g.constants))
        times = {name: self._times(name, formats) for name in names if name in self._trials.specimens}
        errors = self._trials.errors_alone({name: [by_name[each] for each in list(times[name])[1:]] for name in times})
        ladders = {
            name: {precision: search.Option(times[name][precision], error) for precision, error in each.items()}
            for name, each in errors.items()
        }

        def error_of(chosen: dict[str, str]) -> float:
            self._progress("Trying a choice")
            return error_bound(self._trials.errors({name: by_name[precision] for name, precision in chosen.items()}))

        chosen = search.choose(ladders, error_of, aim)
        return {name: self._choice(name, by_name[chosen[name]], errors) if name in chosen else None for name in times}

    def _times(self, name: str, formats: Sequence[Format]) -> dict[str, float]:
        """For fp32, and for each format that is clearly faster than those before it."""
        specimen = self._trials.specimens[name]
        if self._processor is None:
            return {FP32: 0.0}
        times = {FP32: self._microseconds(self._processor, name, fp32_rates(specimen.weight))}
        for each in formats:
            if each.suits(specimen.layer) and (rates := each.rates(self._processor, specimen.layer)):
                time = self._microseconds(self._processor, name, rates)
                times |= {each.name: time} if time < min(times.values()) * (1 - _LEAST_SAVING) else {}
        return times

    def _microseconds(self, processor: Processor, name: str, rates: Rates) -> float:
        return microseconds(processor, self._trials.specimens[name].layer, rates, self._trials.size(name))

    def _choice(self, name: str, chosen: Format, errors: Mapping[str, Mapping[str, float]]) -> Choice:
        specimen, processor, saved = self._trials.specimens[name], self._processor, None
        if processor and (rates := chosen.rates(processor, specimen.layer)):
            before, after = (self._microseconds(processor, name, each) for each in (fp32_rates(specimen.weight), rates))
            saved = round(before - after, 2)
        return Choice(chosen, self._trials.fit(name, chosen), errors[name].get(chosen.name), saved)

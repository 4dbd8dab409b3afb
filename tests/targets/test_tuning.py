import json

import pytest

from frostfold.common.cache import cache_folder
from frostfold.targets import tuning


class Clock:
    """Stands in for the `time` module, and moves only when a kernel runs."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def kernels(self, **seconds):
        def run(cost):
            self.now += cost

        return lambda: {name: [lambda cost=cost: run(cost)] for name, cost in seconds.items()}


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("FROSTFOLD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "time", clock := Clock())
    return clock


def tuner(machine="this one"):
    return tuning.Tuner(lambda step: None, machine)


def saved_cache(clock):
    first = tuner()
    first.measure("layer", clock.kernels(slow=2.0, fast=1.0))
    first.save()
    (path,) = cache_folder().iterdir()
    return path


def test_timings_are_remembered_for_one_machine(clock):
    saved_cache(clock)
    assert tuner().measure("layer", None) == {"slow": 2e6, "fast": 1e6}
    assert tuner("another").measure("layer", clock.kernels(slow=4.0)) == {"slow": 4e6}


def test_timing_stops_after_a_minute_and_the_next_run_goes_on_from_there(clock):
    def run():
        each = tuner()
        measured = [each.measure(f"layer {n}", clock.kernels(only=11.0)) is not None for n in range(5)]
        each.save()
        return measured

    assert run() == [True, True, False, False, False]  # three rounds each
    assert run() == [True, True, True, True, False]


def with_timings(timings):
    return lambda text: json.dumps(json.loads(text) | {"timings": timings})


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:20],
        lambda text: "[1, 2]",
        lambda text: "null",
        lambda text: "[" * 100_000,
        lambda text: '{"layer": {"fast": 1}}',
        lambda text: text.replace('"slow"', '"slaw"'),
        with_timings([1]),
        with_timings({"layer": None}),
        with_timings({"layer": {"slow": "2", "fast": -1}}),
    ],
)
def test_a_damaged_cache_is_measured_again_and_mended(clock, damage):
    path = saved_cache(clock)
    path.write_text(damage(path.read_text()))
    again = tuner()
    assert again.measure("layer", clock.kernels(slow=4.0, fast=2.0)) == {"slow": 4e6, "fast": 2e6}
    again.save()
    assert tuner().measure("layer", None) == {"slow": 4e6, "fast": 2e6}


def test_a_cache_that_can_be_neither_read_nor_written_is_no_error(clock):
    path = saved_cache(clock)
    path.unlink()
    path.mkdir()
    assert saved_cache(clock).is_dir()

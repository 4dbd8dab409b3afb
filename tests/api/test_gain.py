"""The timing at the end of `optimize`. No test here depends on how long anything takes."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import frostfold
from frostfold.api import bench, gain
from frostfold.api.contestants import Contestant
from frostfold.report.next_step import next_step
from tests.support import Model, export, randn, save

pytestmark = pytest.mark.usefixtures("brief_timing")


def layers():
    return Model(lambda m, x: m.second(m.first(x).relu()), first=nn.Linear(8, 8), second=nn.Linear(8, 8))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gain"), layers(), randn(16, 8), dynamic=[{0: torch.export.Dim("rows")}])


def test_the_gain_heads_every_report(path, tmp_path):
    pages = [tmp_path / f"report.{suffix}" for suffix in ("json", "md", "html")]
    report = frostfold.optimize(path, tmp_path / "out.pt2", report=pages, pin="inputs_0.0=4").report
    speed, (data, markdown, html) = report.speed, (page.read_text(encoding="utf-8") for page in pages)
    assert json.loads(data)["speed"]["speedup"] == speed.speedup == speed.original_ms / speed.loaded_ms
    assert speed.inputs == {"inputs_0": [4, 8]}
    assert {"first", "second"} <= speed.modules.keys()
    assert list(map(sum, zip(*speed.modules.values(), strict=True))) == pytest.approx(
        [speed.original_ms, speed.loaded_ms]
    )
    assert markdown.startswith(f"**{frostfold.speed.gain(report).headline}** on ")
    assert html.index(speed.processor) < html.index("<h1>") < html.index("<th>Time</th>")


@pytest.mark.parametrize(
    ("options", "limit", "why"),
    [
        ({"bench": False}, None, None),
        ({"verify": False}, None, None),
        ({}, "_MOST_WEIGHT_BYTES", "the weights are over"),
        ({}, "_LONGEST_CALL_SECONDS", "one call takes"),
    ],
)
def test_what_is_timed_only_on_request(path, monkeypatch, options, limit, why):
    if limit:
        monkeypatch.setattr(gain, limit, 0)
    report = frostfold.optimize(path, **options).report
    assert report.speed is None
    assert report.not_timed.startswith(why) if why else report.not_timed is None
    assert frostfold.optimize(path, **options | {"bench": True}).report.speed


def test_a_failure_to_time_keeps_the_result(path, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(gain, "as_loaded", fail)
    report = frostfold.optimize(path, tmp_path / "out.pt2", report=tmp_path / "report.md").report
    assert (report.speed, report.not_timed, report.verification.passed) == (None, "no room", True)
    assert (tmp_path / "report.md").read_text().startswith("**Not timed**: no room.")
    assert frostfold.verify(path, tmp_path / "out.pt2")


@pytest.mark.parametrize("decomposed", [False, True])
def test_each_call_starts_from_the_same_state_and_leaves_no_trace(decomposed):
    def step(m, x, position):
        m.cache.index_copy_(0, m.filled + position, x)  # out of range on the second call, unless both are rewound
        m.filled.add_(1)
        position.add_(1)
        return m.cache.sum(0) + torch.rand(3)

    model = Model(step, cache=torch.zeros(1, 3), filled=torch.zeros(1, dtype=torch.long))
    source = export(model, randn(1, 3), torch.zeros(1, dtype=torch.long), decomposed=decomposed)
    for counter in (source.state_dict["filled"], source.example_inputs[0][1]):
        counter.zero_()
    random_state = torch.get_rng_state()
    result = frostfold.optimize(source, verify=False, bench=True)
    assert result.report.speed, result.report.not_timed
    assert (source.state_dict["filled"], result.program.state_dict["filled"], source.example_inputs[0][1]) == (0, 0, 0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("seconds_of_a_round", "calls"), [(0.01, 7), (1.5, 3), (40.0, 1)])
def test_slow_programs_get_fewer_rounds(monkeypatch, seconds_of_a_round, calls):
    clock = []
    monkeypatch.setattr(bench.time, "perf_counter", lambda: 100.0 * len(clock))
    contestant = Contestant(lambda: clock.append(0), lambda: None, None, [], "cpu")
    (samples,), _ = bench.race([contestant], 2.0, seconds_of_a_round)
    assert len(samples) == len(clock) == calls


def test_the_gate_holds_the_loaded_program_against_stock_torch(path):
    passed, failed = (frostfold.bench(path, path, seconds=0, min_speedup=least) for least in (1e-9, 1e9))
    assert (passed.passed, failed.passed) == (True, False)
    assert [timing.runner for timing in passed.timings] == ["stock", "load"]


@pytest.mark.parametrize(
    ("options", "measured", "flops", "headline", "advice"),
    [
        ({}, {}, 10**9, "2.00x faster", "--precision int16"),
        ({}, {}, 10, "2.00x faster", "--precision int8-weights"),
        ({"precision": "int16"}, {"speedup": 1.02}, 10**9, "No faster", "--precision auto"),
        ({"precision": "int8-weights"}, {}, 10, "2.00x faster", "--precision int4-weights"),
        ({"exact": True}, {"speedup": 0.8}, 10**9, "Slower (0.80x)", "drop --exact"),
        ({}, {"speedup": 1.0, "torch_share": 0.9}, 10**9, "No faster", "bench --per-op"),
        ({}, {"speedup": 1.0, "original_ms": 0.01}, 10**9, "No faster", "larger --inputs"),
        ({}, {"was_busy": True}, 10**9, "2.00x faster", "machine was busy"),
    ],
)
def test_what_is_said_of_a_timing(path, options, measured, flops, headline, advice):
    speed = replace(frostfold.Speed(2.0, 1.0, 10.0, 10.0, 5.0, "Z80", 2, {}, {}, 0.0, False), **measured)
    report = frostfold.preview(path)
    report = replace(report, options=report.options | options, after=replace(report.after, flops=flops))
    said = frostfold.speed.gain(replace(report, speed=replace(speed, next_step=next_step(report, speed))))
    assert (said.headline, advice in said.notes[0]) == (headline, True)

"""Capture and replay, with a stand-in for `torch.cuda` that keeps its rules and its state."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.export import Dim

from frostfold.runtime import cuda_capture
from frostfold.runtime.cuda_graph import Replay, can_replay
from frostfold.serialization.exported import from_exported
from tests.support import Model, assert_close, export, randn


class PretendCuda:
    def __init__(self):
        self.own = threading.local()
        self.sync_mode, self.replays, self.graphs_begun = 0, 0, 0
        self.capture, self.is_generator_capturing, self.open_pools = None, False, set()

    def install(self, monkeypatch):
        def idle(*_):
            pass

        members = {
            "device": nullcontext,
            "Event": lambda: SimpleNamespace(wait=idle, record=idle),
            "Stream": lambda: SimpleNamespace(wait_stream=idle),
            "CUDAGraph": lambda: PretendGraph(self),
            "current_stream": lambda: self.side_stream or SimpleNamespace(wait_stream=idle),
            "stream": self.stream,
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: self.own_capture is not None,
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_mode", mode),
        }
        for name, member in members.items():
            monkeypatch.setattr(torch.cuda, name, member)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: self.open_pools.remove(pool), False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", idle, False)

    @property
    def side_stream(self):
        return getattr(self.own, "stream", None)

    @property
    def own_capture(self):
        return self.capture if self.capture and self.capture.stream is self.side_stream else None

    @contextmanager
    def stream(self, stream):
        self.own.stream = stream
        try:
            yield
        finally:
            self.own.stream = None

    def kernel(self, function, x):
        """In a capture it is only recorded."""
        if self.own_capture is None:
            return function(x)
        result = torch.full_like(x, torch.nan)
        self.capture.kernels.append(lambda: result.copy_(function(x)))
        return result

    def wait(self, *, is_reported=True):
        if self.own_capture:
            self.capture.is_void = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if is_reported and self.sync_mode:
            assert self.sync_mode == "warn"
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def assert_at_rest(self):
        assert (self.side_stream, self.capture, self.sync_mode) == (None, None, 0)
        assert (self.is_generator_capturing, self.open_pools) == (False, set())


class PretendGraph:
    def __init__(self, cuda):
        self.cuda, self.kernels, self.is_void = cuda, [], False

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert cuda.capture is None
        assert cuda.side_stream is not None
        self.stream, self.pool = cuda.side_stream, pool
        cuda.capture, cuda.is_generator_capturing = self, True
        cuda.open_pools.add(pool)
        cuda.graphs_begun += 1
        time.sleep(0.002)  # lets other threads in

    def capture_end(self):
        self.cuda.capture = None
        if self.is_void:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.open_pools.remove(self.pool)
        self.cuda.is_generator_capturing = False

    @torch.inference_mode()
    def replay(self):
        assert self.cuda.own_capture is None
        self.cuda.replays += 1
        for kernel in self.kernels:
            kernel()


@pytest.fixture
def cuda(monkeypatch):
    pretend = PretendCuda()
    pretend.install(monkeypatch)
    yield pretend
    pretend.assert_at_rest()


def sine(cuda, first=lambda: None):
    def run(x, unused=None):
        first()
        return [cuda.kernel(torch.sin, x)]

    return Replay(run, torch.device("cpu"))


def assert_right(replay, inputs):
    """Only after the last call, which could have overwritten an earlier result."""
    for (result,), x in zip([replay(x, 2) for x in inputs], inputs, strict=True):
        assert_close(result, x.sin())
        assert result.stride() == x.sin().stride()


def test_each_kind_of_call_gets_a_graph_of_its_own(cuda):
    replay = sine(cuda)
    with torch.inference_mode():
        assert_right(replay, [randn(2, 3)])
    assert_right(replay, [randn(2, 3), randn(2, 3), randn(2, 3).double(), randn(3, 2).T, randn(3, 2).T])
    assert (cuda.graphs_begun, cuda.replays) == (3, 6)
    assert_right(replay, [randn(3).expand(2, 3), randn(2, 6)[:, ::2]])
    assert (cuda.graphs_begun, cuda.replays) == (3, 6)
    with torch.backends.flags(fp32_precision="tf32"):
        assert_right(replay, [randn(2, 3), randn(3, 2).T])
    assert cuda.graphs_begun == 4


@pytest.mark.filterwarnings("error")
def test_a_program_that_waits_for_the_host_is_never_captured(cuda):
    assert_right(sine(cuda, cuda.wait), [randn(3), randn(3)])
    assert cuda.graphs_begun == 0


def test_a_wait_in_another_thread_neither_raises_nor_counts(cuda):
    with ThreadPoolExecutor(1) as other:
        assert_right(sine(cuda, lambda: other.submit(cuda.wait).result()), [randn(3), randn(3)])
    assert cuda.replays == 2


def test_the_warning_of_a_real_op_is_noticed(cuda, monkeypatch):
    monkeypatch.setattr(cuda_capture, "_SYNC_WARNING", "var")
    warns = sine(cuda, lambda: cuda.sync_mode and torch.ops.aten.var.default._op(torch.ones(1)))
    assert_right(warns, [randn(3)])
    assert cuda.graphs_begun == 0


def test_a_failed_capture_leaves_no_trace_and_is_not_tried_again(cuda):
    with pytest.warns(RuntimeWarning, match="op by op") as caught:
        assert_right(sine(cuda, lambda: cuda.wait(is_reported=False)), [randn(3), randn(3), randn(3).double()])
    assert (len(caught), cuda.replays) == (1, 0)


def test_a_replay_that_gives_another_result_is_not_used(cuda):
    def run(x, unused):
        return [cuda.kernel(torch.cos if cuda.own_capture else torch.sin, x)]

    with pytest.warns(RuntimeWarning, match="another result"):
        assert_right(Replay(run, torch.device("cpu")), [randn(3), randn(3)])


def test_a_bad_call_raises_its_own_error_and_costs_no_graph(cuda):
    replay = Replay(lambda x, unused: [cuda.kernel(torch.sin, x.view(3))], torch.device("cpu"))
    with pytest.raises(RuntimeError, match="invalid for input of size 4"):
        replay(randn(4), 2)
    assert_right(replay, [randn(3), randn(3)])
    assert cuda.replays == 2


def test_inside_the_callers_capture_the_ops_join_that_graph(cuda):
    replay, x, graph = sine(cuda), randn(3), torch.cuda.CUDAGraph()
    replay(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(object(), "global")
        (result,) = replay(x)
        graph.capture_end()
    x.normal_()
    graph.replay()
    assert_close(result, x.sin())


def test_first_calls_from_many_threads_capture_one_at_a_time(cuda):
    replays = [sine(cuda) for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda replay: assert_right(replay, list(randn(5, 3))), replays * 2))
    assert cuda.graphs_begun == 3


@pytest.mark.parametrize(
    ("body", "dynamic", "expected"),
    [
        (lambda m, x: (x * m.w).relu_(), None, True),
        (lambda m, x: x * m.w, [{0: Dim("n")}], False),
        (lambda m, x: x * m.w.add_(1), None, False),
        (lambda m, x: x.mul_(2) + 1, None, False),
        (lambda m, x: (x + 1, x[0]), None, False),
        (lambda m, x: x + torch.rand(3), None, False),
        (lambda m, x: x[x > 0], None, False),
        (lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), None, False),
    ],
)
def test_what_may_be_replayed(body, dynamic, expected):
    assert can_replay(from_exported(export(Model(body, w=randn(3)), randn(2, 3), dynamic=dynamic))) == expected

"""A program on the engine is called as one in torch is: from anywhere, and with whatever torch accepts."""

import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import frostfold
from frostfold.runtime.engine.native.compiler import Compiler
from frostfold.runtime.engine.native.threads import Launcher
from tests.runtime.models import convolutional, perceptron
from tests.support import Model, assert_close, posix_only, randn

ROWS = [{0: Dim("rows", min=0)}]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_calls_from_several_threads_keep_apart(load, launches, threads):
    model = perceptron()
    module, batches = load(model, randn(4, 16), dynamic=ROWS), [randn(1 + 97 * (n % 9), 16) for n in range(120)]
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(module, batches))
    assert len(launches) == len(batches)
    for output, batch in zip(outputs, batches, strict=True):
        assert_close(output, model(batch))


def test_each_call_uses_as_many_threads_as_torch_then_has(load, launches, threads):
    model, x = convolutional(), randn(2, 4, 9, 9)
    module = load(model, x)
    for count in (1, 3, 2, 5, 1):
        threads(count)
        assert_close(module(x), model(x))
    assert launches == [1, 3, 2, 5, 1]


def exit_code_in_a_child(is_right):
    with warnings.catch_warnings(action="ignore"):  # newer Pythons warn of a fork beside threads
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(0 if is_right() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@posix_only
def test_a_forked_child_and_its_parent_go_on_calling(load, launches, threads):
    model, x = perceptron(), randn(50, 16)
    threads(2)
    module = load(model, x)
    expected = module(x)

    def is_right():
        is_torch_alive = torch.ones(1 << 20).sum() == 1 << 20  # enough work for torch to share it between threads
        return is_torch_alive and torch.equal(module(x), expected) and launches == [2, 2]

    assert exit_code_in_a_child(is_right) == 0
    assert_close(module(x), model(x))
    assert launches == [2, 2]


def test_python_runs_in_other_threads_during_a_call(load, monkeypatch):
    x = randn(4096, 16)
    module, launch = load(perceptron(), x), Launcher.__call__
    inside, was_seen_inside = [], threading.Event()

    def marked(*arguments):
        inside.append(True)
        has_finished = launch(*arguments)
        inside.clear()
        return has_finished

    def call_until_seen():
        for _ in range(20_000):
            if not was_seen_inside.is_set():
                module(x)

    monkeypatch.setattr(Launcher, "__call__", marked)
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that no thread loses the GIL unless it lets go of it
    try:
        caller = threading.Thread(target=call_until_seen)
        caller.start()
        while caller.is_alive():
            if inside:
                was_seen_inside.set()
            caller.join(1e-4)
    finally:
        sys.setswitchinterval(usual)
    assert was_seen_inside.is_set()


def test_a_later_call_never_overwrites_an_output(load, launches):
    def body(m, x):
        hidden = m.layer(x)
        return hidden, hidden[:, 1], hidden.clone(), m.layer(hidden).relu(), m.layer.bias.clone()

    model, batches = Model(body, layer=nn.Linear(16, 16)), [randn(rows, 16) for rows in (4, 4, 900, 4)]
    module = load(model, batches[0], dynamic=ROWS)
    for output in module(batches[0]):
        output.zero_()
    kept = [module(batch) for batch in batches]
    assert len(launches) == 5
    for outputs, batch in zip(kept, batches, strict=True):
        torch.testing.assert_close(outputs, model(batch))
        storages = [output.untyped_storage().data_ptr() for output in outputs]
        assert [storages.index(storage) for storage in storages] == [0, 0, 2, 3, 4]


TRACERS = {
    "jit": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "make_fx": lambda module, x: make_fx(module)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "vmap": lambda module, x: lambda y: torch.vmap(module)(torch.stack([x, y]))[1],
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore")
def test_a_tracer_sees_the_ops_and_leaves_nothing_behind(load, launches, tracer):
    model, x = perceptron(), randn(4, 16)
    module = load(model, x, dynamic=None if tracer == "jit" else ROWS)
    assert_close(TRACERS[tracer](module, torch.zeros(4, 16))(x), model(x))
    assert_close(module(lazily_negated(x)), model(-x))
    assert not launches
    assert_close(module(x), model(x))
    assert launches


def lazily_negated(x):
    """Its memory holds `x`, so the kernels must leave it to torch."""
    return torch.complex(x, x).conj().imag


LAYOUTS = {
    "channels-last": lambda: randn(2, 5, 5, 4).permute(0, 3, 1, 2),
    "transposed": lambda: randn(2, 4, 5, 5).mT,
    "batch innermost": lambda: randn(4, 5, 5, 2).movedim(-1, 0),
    "with gaps": lambda: randn(2, 4, 7, 11)[:, :, 1:6, 1::2],
    "with an offset": lambda: randn(201)[1:].view(2, 4, 5, 5),
    "expanded": lambda: randn(1, 4, 5, 1).expand(2, 4, 5, 5),
    "overlapping": lambda: randn(2, 4, 9).unfold(-1, 5, 1),
    "a parameter": lambda: nn.Parameter(randn(2, 4, 5, 5)),
}


def test_outputs_follow_the_layout_of_the_input_as_in_torch(load, launches):
    model = convolutional()
    module = load(model, randn(2, 4, 5, 5))
    for name, make in LAYOUTS.items():
        for _ in range(2):  # the first call may run in torch, to learn the layout
            x = make()
            launches.clear()
            actual, expected = module(x), model(x)
            assert_close(actual, expected)
            assert actual.stride() == expected.stride(), name
        assert launches, name


def test_an_empty_batch_and_then_a_full_one(load, launches):
    model, x = perceptron(), randn(1, 16)
    module = load(model, randn(4, 16), dynamic=ROWS)
    assert module(randn(0, 16)).shape == (0, 16)
    assert_close(module(x), model(x))
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32])
def test_another_dtype_is_computed_or_refused_as_by_torch(load, launches, dtype):
    model = Model(lambda m, x, y: m.layer(x) * y, layer=nn.Linear(4, 4))
    x, other = randn(3, 4), (randn(3, 4) * 9).to(dtype)
    module = load(model, x, randn(3, 4))
    assert_close(module(x, other), model(x, other))
    with pytest.raises(frostfold.InputRejected, match=f"inputs_0 is {dtype}, and was torch.float32"):
        module(other, x)
    assert_close(module(x, x), model(x, x))
    assert len(launches) == 1


@pytest.mark.parametrize("outside", [-1, 7, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_raises_and_harms_no_later_call(load, launches, outside):
    model = Model(lambda m, ids: m.layer(m.table(ids))[0], table=nn.Embedding(7, 4), layer=nn.Linear(4, 4))
    ids = torch.tensor([6, 0])
    module = load(model, ids)
    with pytest.raises(IndexError, match="out of range"):
        module(torch.tensor([0, outside]))
    assert_close(module(ids), model(ids))
    assert_close(module(ids.int()), model(ids))
    assert len(launches) == 2


def test_a_new_size_compiles_nothing(load, launches, monkeypatch):
    def body(m, x):
        heads = m.layer(m.norm(x)).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return m.conv(mixed).mean(2)

    model = Model(body, norm=nn.LayerNorm(16), layer=nn.Linear(16, 16), conv=nn.Conv2d(2, 8, 3, padding=1))
    module = load(model, randn(2, 5, 16), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}])
    monkeypatch.setattr(Compiler, "address_of", lambda *_: pytest.fail("a kernel was compiled"))
    for sizes in ((1, 1), (3, 2), (2, 33), (1, 130)):
        x = randn(*sizes, 16)
        assert_close(module(x), model(x))
    assert len(launches) == 4

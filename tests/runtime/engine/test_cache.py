"""Object code is kept between processes, and nothing depends on that."""

import ctypes

import pytest

from frostfold.runtime.engine.native.compiler import Compiler
from frostfold.runtime.engine.native.language import INT, Pointer
from frostfold.runtime.engine.native.machine import this_machine


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FROSTFOLD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles_anew(number):
    """Gets a function that stores the number, as a new process would, and runs it."""
    emitted = []

    def store(address):
        emitted.append(number)
        Pointer.at(address, INT)[0] = number

    compiler, result = Compiler(this_machine()), ctypes.c_int64()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.address_of(f"store {number}", 1, store))(ctypes.byref(result))
    assert result.value == number
    return bool(emitted)


def entries(cache):
    return {path for path in cache.rglob("*") if path.is_file()}


def test_a_function_is_compiled_once(cache):
    assert [compiles_anew(number) for number in (1, 2, 1, 2)] == [True, True, False, False]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda code: code[:-9], lambda code: code[:99] + bytes([code[99] ^ 1]) + code[100:]],
    ids=["emptied", "cut short", "a flipped bit"],
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    compiles_anew(1)
    (entry,) = entries(cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles_anew(1), compiles_anew(1)] == [True, False]


def test_an_entry_under_the_name_of_another_is_not_run(cache):
    compiles_anew(1)
    (first,) = entries(cache)
    compiles_anew(2)
    (second,) = entries(cache) - {first}
    second.write_bytes(first.read_bytes())
    assert compiles_anew(2)


def test_without_a_writable_cache_functions_are_compiled_in_memory(cache):
    cache.write_text("a file, where the folder would be")
    assert [compiles_anew(1), compiles_anew(1)] == [True, True]

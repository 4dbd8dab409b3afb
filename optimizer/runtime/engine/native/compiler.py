"""Compiles functions to object code, keeps that in the user's cache folder, and loads it into the process."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import torch
from llvmlite import binding as llvm

from frostfold.common import cache as user_cache
from frostfold.common.version import VERSION
from frostfold.runtime.engine.native import language
from frostfold.runtime.engine.native.machine import Machine

_lock = threading.RLock()
# A child must not inherit the lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cache_key(machine: Machine, subject: str) -> str:
    """Changes with the engine's source, the processor, and the versions of frostfold, torch and LLVM."""
    versions = VERSION, torch.__version__, llvmlite.__version__
    return hashlib.sha256(f"{_source_digest()} {versions} {machine} {subject}".encode()).hexdigest()[:32]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def recall(key: str) -> bytes | None:
    """None if the entry is missing or damaged."""
    with suppress(OSError):
        stored = (user_cache.cache_folder() / "engine" / key).read_bytes()
        checksum, content = stored[:32], stored[32:]
        return content if checksum == _checksum(key, content) else None
    return None


def remember(key: str, content: bytes) -> None:
    user_cache.store(user_cache.cache_folder() / "engine" / key, _checksum(key, content) + content)


class Compiler:
    """Functions stay loaded for as long as the process lives, and are shared by all programs."""

    def __init__(self, machine: Machine) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        self._machine = machine
        self._target = self._target_machine()
        self._process = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target_machine())
        self._addresses: dict[str, int] = {}

    def _target_machine(self) -> Any:
        machine = self._machine
        # On most processors, gathers and scatters are slower than moving the elements one by one.
        tuning = "-prefer-256-bit,+prefer-no-gather,+prefer-no-scatter" if machine.is_x86 else ""
        features = ",".join(filter(None, (machine.features, tuning)))
        return llvm.Target.from_triple(machine.triple).create_target_machine(machine.cpu, features, opt=2, jit=True)

    def address_of(self, description: str, parameters: int, body: Callable[..., None]) -> int:
        """`description` must tell apart any two bodies that emit different code."""
        with _lock:
            if description not in self._addresses:
                key = cache_key(self._machine, description)
                name, code = f"frostfold_{key}", recall(key)
                if code is None:
                    code = self._compile(language.define(name, parameters, body, self._machine))
                    remember(key, code)
                self._process.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._process.finalize_object()
                self._addresses[description] = self._process.get_function_address(name)
            return self._addresses[description]

    def _compile(self, source: str) -> bytes:
        module = llvm.parse_assembly(source)
        module.verify()
        # Kernels are vectorized and unrolled as they should be, so only the clean-up passes are worth their time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_new_gvn_pass()
        passes.run(module, llvm.create_pass_builder(self._target, llvm.create_pipeline_tuning_options()))
        code: bytes = self._target.emit_object(module)
        return code


@cache
def compiler_for(machine: Machine) -> Compiler:
    return Compiler(machine)

"""llama.cpp, through llama-cpp-python, which pip builds for this processor. Runs in a process without torch."""

import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

_CONTEXT = 2304
_models: dict[str, Any] = {}


def quantize(source: Path, output: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(output), options):
        raise RuntimeError(f"llama.cpp cannot quantize {source}.")


def _opened(path: Path, threads: int, **options: Any) -> Any:
    return llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False, **options)


def generate(
    path: Path, threads: int, has_flash_attention: bool, prompt: list[int], count: int, remembered: int
) -> tuple[list[int], list[float]]:
    """Greedy tokens, and the clock at the start and after each. Remembers so many tokens from its last such call."""
    key = f"{path} {has_flash_attention} {bool(remembered)}"
    if key not in _models:
        _models[key] = _opened(path, threads, n_ctx=_CONTEXT, flash_attn=has_flash_attention)
    model, tokens, stamps = _models[key], [], [time.perf_counter()]
    model.n_tokens = min(model.n_tokens, remembered)
    unread = prompt[model.n_tokens :]
    for _ in range(count):
        model.eval(unread)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        unread = [int(logits.argmax())]
        tokens += unread
        stamps.append(time.perf_counter())
    return tokens, stamps


def losses(path: Path, threads: int, passages: list[list[int]]) -> list[float]:
    """For each passage, the mean negative log-likelihood of its tokens."""
    model, found = _opened(path, threads, n_ctx=max(map(len, passages)), logits_all=True), []
    for ids in passages:
        model.reset()
        model.eval(ids)
        logits = model.scores[: len(ids) - 1]
        shifted = logits - logits.max(1, keepdims=True)
        found.append(float(np.mean(np.log(np.exp(shifted).sum(1)) - shifted[range(len(shifted)), ids[1:]])))
    return found

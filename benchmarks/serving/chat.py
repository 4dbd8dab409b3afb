"""SmolLM2: the rates of reading a prompt and of decoding, and the perplexity of each precision."""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import frostfold
from benchmarks.real_inputs import prose
from benchmarks.serving.folders import optimized
from sample_models.hub import pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Each with llama.cpp's format of as many bits.
PARTS = {"chat": "F16", "int8-weights": "Q8_0", "int4-weights": "Q4_0"}
HEADER = (
    "| Contestant | Decoding, tokens/s | At 2,000 tokens | Prompt, tokens/s | Perplexity | Eager's tokens |\n"
    "|---|--:|--:|--:|--:|--:|"
)
_ROUNDS, _NEW_TOKENS, _SHORT, _PROMPT, _LONG = 3, 48, 16, 512, 2000
_PASSAGES, _CALIBRATION_PASSAGES, _CALIBRATION_LENGTH = 6, 16, 256
_PAUSE = 0.05

#: Takes a prompt, the number of tokens to add, and how many of the prompt's it may remember from its last such call.
#: Gives the tokens, and the clock at the start and after each.
Generate = Callable[[list[int], int, int], tuple[list[int], list[float]]]


@dataclass
class _Contestant:
    """Of several `ways`, the fastest counts for each figure."""

    ways: list[Generate]
    losses: Callable[[list[list[int]]], list[float]]
    rates: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)

    def best(self, figure: str) -> float:
        return max(statistics.median(rates) for (name, _), rates in self.rates.items() if name == figure)


class _Served:
    """A model that has transformers' `generate`, and the streamer that it reports to."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, transformers.DynamicCache(config=model.config)
        self._stamps: list[float] = []

    def put(self, _: Any) -> None:
        self._stamps.append(time.perf_counter())

    def end(self) -> None:
        del self._stamps[1]  # the prompt is put too

    def generate(self, prompt: list[int], count: int, remembered: int) -> tuple[list[int], list[float]]:
        self._cache.crop(min(remembered - self._cache.get_seq_length(), 0) if remembered else 0)
        ids, self._stamps = torch.tensor([prompt]), [time.perf_counter()]
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "streamer": self}
        kept = {"cache": self._cache} if remembered else {}
        output = self._model.generate(ids, attention_mask=torch.ones_like(ids), **options, **kept)
        return output[0, len(prompt) :].tolist(), self._stamps

    def losses(self, passages: list[list[int]]) -> list[float]:
        batches = map(torch.tensor, passages)
        return [float(F.cross_entropy(self._model(ids[None]).logits[0, :-1], ids[1:])) for ids in batches]

    def contestant(self) -> _Contestant:
        return _Contestant([self.generate], self.losses)


@cache
def _texts() -> tuple[list[int], list[int]]:
    """Tokens to measure on, and those of other topics to calibrate on."""
    tokenizer, topics = transformers.AutoTokenizer.from_pretrained(NAME), prose()
    measured, others = ([token for text in topics[start::2] for token in tokenizer.encode(text)] for start in (0, 1))
    return measured, others


def _passages(tokens: list[int], count: int) -> list[list[int]]:
    starts = range(0, len(tokens) - _PROMPT, len(tokens) // count)
    return [tokens[start : start + _PROMPT] for start in starts[:count]]


def _our_folders(part: str, folder: Path) -> dict[str, Path]:
    plain = optimized(NAME, folder)
    if part == "chat":
        return {"frostfold": plain}
    folders = {f"frostfold {part}": optimized(NAME, folder, variant=part, precision=part)}
    if part == "int4-weights":
        inputs = folder / "chat-inputs"
        if not inputs.exists():
            with frostfold.hf.recording(frostfold.hf.load(plain), inputs.with_suffix(".draft")) as model:
                for ids in _passages(_texts()[1], _CALIBRATION_PASSAGES):
                    model(torch.tensor([ids[:_CALIBRATION_LENGTH]]))
            inputs.with_suffix(".draft").rename(inputs)
        calibrated = optimized(NAME, folder, variant=f"{part}-with-inputs", precision=part, inputs=inputs)
        folders[f"frostfold {part} with --inputs"] = calibrated
    return folders


def _gguf(folder: Path, kind: str) -> Path:
    return folder / f"{Path(NAME).name}.{kind}.gguf"


def _peer_process() -> ProcessPoolExecutor:
    """So that its OpenMP and torch's do not meet."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def prepare(part: str, folder: Path) -> None:
    from benchmarks.serving import gguf_file, llama_peer

    _our_folders(part, folder)
    halves, wanted, draft = _gguf(folder, "F16"), _gguf(folder, PARTS[part]), _gguf(folder, "draft")
    if not halves.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        gguf_file.write_gguf(pretrained("AutoModelForCausalLM", NAME), tokenizer, draft)
        draft.rename(halves)
    if not wanted.exists():
        with _peer_process() as process:
            process.submit(llama_peer.quantize, halves, draft, PARTS[part]).result()
        draft.rename(wanted)


def rows(part: str, folder: Path) -> list[str]:
    from benchmarks.serving import llama_peer

    models = {"eager": pretrained("AutoModelForCausalLM", NAME)} if part == "chat" else {}
    models |= {label: frostfold.hf.load(path) for label, path in _our_folders(part, folder).items()}
    contestants = {label: _Served(model).contestant() for label, model in models.items()}
    with _peer_process() as process:

        def in_peer(function: Callable[..., Any], *arguments: Any) -> Any:
            return process.submit(function, _gguf(folder, PARTS[part]), torch.get_num_threads(), *arguments).result()

        ways: list[Generate] = [partial(in_peer, llama_peer.generate, is_flash) for is_flash in (False, True)]
        contestants[f"llama.cpp {PARTS[part]}"] = _Contestant(ways, partial(in_peer, llama_peer.losses))
        _race(list(contestants.values()))
        return [_row(label, each, contestants.get("eager")) for label, each in contestants.items()]


def _race(contestants: list[_Contestant]) -> None:
    """No length comes twice, so nothing gains from having planned for it before."""
    text = _texts()[0]
    turns = [(each, number, way) for each in contestants for number, way in enumerate(each.ways)]
    for _, _, way in turns:
        way(text[:2], 2, 0)
    for round_ in range(_ROUNDS):
        more = round_ * (_NEW_TOKENS + 1)
        calls = {
            "short": (text[: _SHORT + more], _NEW_TOKENS, 0),
            "long": (text[: _LONG + more], _NEW_TOKENS, _LONG - 1),
            "prompt": (text[round_ : _PROMPT + 2 * round_], 1, 0),
        }
        for figure, (prompt, count, remembered) in calls.items():
            for contestant, number, way in turns[round_:] + turns[:round_]:
                time.sleep(_PAUSE)
                tokens, stamps = way(prompt, count, remembered)
                first, *others = (end - start for start, end in pairwise(stamps))
                rates = [1 / seconds for seconds in others] or [len(prompt) / first]
                contestant.rates.setdefault((figure, number), []).extend(rates)
                contestant.tokens += tokens if number == 0 else []


def _row(label: str, contestant: _Contestant, eager: _Contestant | None) -> str:
    perplexity = math.exp(statistics.mean(contestant.losses(_passages(_texts()[0], _PASSAGES))))
    cells = [label, *(f"{contestant.best(figure):,.0f}" for figure in ("short", "long", "prompt")), f"{perplexity:.2f}"]
    same = sum(one == other for one, other in zip(contestant.tokens, eager.tokens, strict=True)) if eager else None
    return f"| {' | '.join(cells)} | {f'{same} of {len(eager.tokens)}' if eager else ''} |"

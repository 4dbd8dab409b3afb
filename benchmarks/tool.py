"""Times frostfold itself, beside what users script today, and prints Markdown tables."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import torch

import frostfold
from benchmarks import processes
from benchmarks.contestants import Entry
from sample_models.hub import HUB

LARGE = ["bert-base", "smollm2", "gpt2", "roberta-base", "seeded-bert", "seeded-decoder"]
COMMANDS = [
    "--help",
    "inspect IN",
    "inspect IN --show-folded",
    "inspect IN --why *",
    "optimize IN -o OUT",
    "optimize IN -o OUT --bench",
    "optimize IN -o OUT --target cpu",
    "optimize IN -o OUT --precision bf16 --max-error 1",
    "optimize IN -o OUT --precision int16",
    "optimize IN -o OUT --report HTML",
    "verify IN OUT",
    "diff IN OUT",
    "check OUT --max-ops 9999",
    "check OUT --frozen",
    "split IN -o HALVES",
    "bench IN OUT --seconds 0",
]


def medians(runs: Mapping[str, Callable[[], object]], rounds: int) -> list[float]:
    """Seconds, taken in turns. A first round, which fills the caches, does not count."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return [statistics.median(samples[1:]) for samples in seconds.values()]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(first: str, others: Iterable[str]) -> None:
    print()
    print_row(first, *(others := list(others)))
    print("|---" + "|--:" * len(others) + "|")


def beside_stock(name: str, source: Path, folder: Path, rounds: int) -> None:
    output, script = folder / "out.pt2", Path(__file__).with_name("stock_script.py")
    optimize = partial(processes.run, processes.FROSTFOLD, "optimize", source, "-o", output)
    imports = ["transformers.modeling_outputs"] * (name in HUB)
    runs: dict[str, Callable[[], object]] = {
        "script": partial(processes.run, sys.executable, script, source, folder / "stock.pt2", *imports),
        "unverified": partial(optimize, "--no-verify", "--weights", "embedded"),
        "default": partial(optimize, "--no-bench"),
    }
    stock, *ours = medians(runs, rounds)
    loads = {"stock": lambda: torch.export.load(output).module(), "ours": lambda: frostfold.load(output)}
    stock_load, load = medians(loads, rounds)
    size = frostfold.format_size(source.stat().st_size)
    ratios = (f"{stock / seconds:.1f}x" for seconds in ours)
    print_row(name, size, f"{stock:.1f}", *ratios, f"{stock_load:.2f}", f"{stock_load / load:.1f}x")


def every_call(entry: Entry, folder: Path, rounds: int) -> dict[str, float]:
    source, output = entry.exported, folder / "out.pt2"
    paths = {"IN": source, "OUT": output, "HTML": folder / "report.html", "HALVES": folder / "halves"}
    runs: dict[str, Callable[[], object]] = {
        f"`frostfold {line}`": partial(processes.run, processes.FROSTFOLD, *(paths.get(w, w) for w in line.split()))
        for line in COMMANDS
    }
    exported, module = torch.export.load(source), entry.sample.module
    runs |= {
        "`optimize(path, output)`": partial(frostfold.optimize, source, output),
        "`optimize(program).program`": lambda: frostfold.optimize(exported).program,
        "`preview(path)`": partial(frostfold.preview, source),
        "`verify(a, b)`": partial(frostfold.verify, source, output),
        "`split(path).main`": lambda: frostfold.split(source).main,
        "`fuse(path, ...)`": partial(frostfold.fuse, source, lambda node: "add" in node.name, "mine"),
        "`freeze(module, ...)`": partial(frostfold.freeze, module, (), entry.inputs),
        "`load(path)`": partial(frostfold.load, output),
    }
    return dict(zip(runs, medians(runs, rounds), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tool", description=__doc__)
    parser.add_argument("--beside", nargs="*", default=LARGE, metavar="MODEL", help="for the race with the script")
    parser.add_argument(
        "--calls", nargs="*", default=["whisper-encoder", "gpt2"], metavar="MODEL", help="for each call"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        print_header("Model", ["Size", "Script, s", "Unverified", "Default", "Stock load, s", "`frostfold.load`"])
        for model in arguments.beside:
            beside_stock(model, Entry(model, {}, arguments.folder).exported, folder, arguments.rounds)
        columns = [every_call(Entry(model, {}, arguments.folder), folder, 1) for model in arguments.calls]
        print_header("Seconds", arguments.calls)
        for call in columns[0] if columns else ():
            print_row(call, *(f"{column[call]:.2f}" for column in columns))


if __name__ == "__main__":
    main()

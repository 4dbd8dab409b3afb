"""Times `--target cuda` against its peers, and `--device cuda` against the CPU. Needs no network."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import frostfold
from frostfold.api.bench import interleave
from frostfold.common.errors import first_line
from frostfold.graph.devices import finishing
from frostfold.verification.compare import relative_error
from sample_models import Sample, build

MODELS = ("seeded-bert", "seeded-resnet", "seeded-decoder")
# torch.compile needs a C compiler, which a bare image may lack.
_OPTIONAL = ("compile",)
_WRONG = 2e-2  # convs run in TF32 by default, for every contestant alike


def race(name: str, folder: Path, device: str) -> dict[str, tuple[float, float]]:
    """For each contestant: the median milliseconds, and the seconds until its first results."""
    sample = build(name)
    model, x = sample.module.to(device), sample.inputs["input"].to(device)
    source, output = folder / "model.pt2", folder / "out.pt2"
    torch.export.save(Sample(model, {"input": x}).export(), source)

    def ours() -> Callable[[], Any]:
        frostfold.optimize(source, output, target=torch.device(device).type, weights="embedded")
        return partial(frostfold.load(output), input=x)

    makers: dict[str, Callable[[], Callable[[], Any]]] = {
        "exported": lambda: partial(torch.export.load(source).module(), input=x),
        "jit": lambda: partial(torch.jit.optimize_for_inference(torch.jit.trace(model, x)), x),
        "compile": lambda: partial(torch.compile(model, mode="reduce-overhead"), x),
        "frostfold": ours,
    }
    runs, ready = {}, {}
    for contestant, make in makers.items():
        start = time.perf_counter()
        try:
            run = finishing(make(), device)
            result = [run().cpu() for _ in range(3)][-1]
        except RuntimeError as error:
            if contestant not in _OPTIONAL:
                raise
            print(f"{name}: {contestant} cannot run here: {first_line(error)}")
            continue
        runs[contestant], ready[contestant] = run, time.perf_counter() - start
        if (off := relative_error(model(x).cpu(), result)) > _WRONG:
            raise SystemExit(f"{name}: {contestant} is off by {off:.1e}")
    samples = zip(runs, interleave(list(runs.values()), 1.0), strict=True)
    return {contestant: (statistics.median(times), ready[contestant]) for contestant, times in samples}


def folding_seconds(folder: Path, layers: int, devices: list[str]) -> dict[str, float]:
    torch.export.save(build("seeded-dora", layers=layers).export(), folder / "dora.pt2")
    seconds = {}
    for device in devices:
        start = time.perf_counter()
        frostfold.optimize(folder / "dora.pt2", folder / "out.pt2", device=device, weights="embedded", verify=False)
        seconds[device] = round(time.perf_counter() - start, 1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--dora-layers", type=int, default=64, help="each has 17 million parameters")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if arguments.device != "cpu":
            print(torch.cuda.get_device_name(arguments.device), "with torch", torch.__version__)
        results = {}
        for name in arguments.models:
            results[name] = race(name, Path(folder), arguments.device)
            print(
                name,
                *(f"{who}: {ms:.2f} ms, ready in {s:.1f} s;" for who, (ms, s) in results[name].items()),
                flush=True,
            )
        for peer in ("exported", "jit", "compile"):
            if ratios := [row[peer][0] / row["frostfold"][0] for row in results.values() if peer in row]:
                print(f"frostfold is {statistics.geometric_mean(ratios):.2f}x {peer}, over {len(ratios)} models")
        print("seconds to fold DoRA:", folding_seconds(Path(folder), arguments.dora_layers, ["cpu", arguments.device]))


if __name__ == "__main__":
    main()

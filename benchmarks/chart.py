"""Draws the speed-ups that `benchmarks.race --save` wrote."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contestants import LABELS

COLOURS = {
    "onnxruntime": "#e0a458",
    "openvino": "#c8553d",
    "cpu_stock": "#8ecae6",
    "engine": "#1f6fb2",
}


def main() -> None:
    source, destination = map(Path, sys.argv[1:])
    results = json.loads(source.read_text())
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(COLOURS)
    for position, (name, colour) in enumerate(COLOURS.items()):
        centres = [model + (position + 0.5) * width - 0.42 for model in range(len(results))]
        axes.bar(centres, [row.get(name, 0) for row in results.values()], width, color=colour, label=LABELS[name])
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(results)), results, fontsize=8)
    axes.set_ylabel("speed-up over the exported program")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=4, fontsize=9, loc="upper left")
    figure.savefig(destination, metadata={"Date": None} if destination.suffix == ".svg" else None)


if __name__ == "__main__":
    main()

"""Times served models beside eager transformers and llama.cpp, in turns, and prints Markdown tables."""

import argparse
from pathlib import Path

import torch

from benchmarks.serving import chat, tasks
from frostfold.graph.devices import processor_name


def main() -> None:
    parts = [*chat.PARTS, *tasks.PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--folder", type=Path, default=Path("build/serving"), help="files that are there are reused")
    parser.add_argument("--prepare", action="store_true", help="only write the files")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(parts):
        parser.error(f"there is no part called {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)
    print(f"{processor_name('cpu')}, {arguments.threads} threads")
    for module in (chat, tasks):
        chosen = [part for part in module.PARTS if part in arguments.parts]
        for part in chosen:
            module.prepare(part, arguments.folder)
        if chosen and not arguments.prepare:
            print(f"\n{module.HEADER}", flush=True)
            for part in chosen:
                with torch.no_grad():
                    print(*module.rows(part, arguments.folder), sep="\n", flush=True)


if __name__ == "__main__":
    main()

"""Moves a graph's JSON to the CPU and back, so that a program for any device can be worked on anywhere.

A program has one main device. The few nodes that are elsewhere, such as a CPU scalar in a CUDA program, carry a mark.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from frostfold.files.layout import all_graphs

#: In the custom metadata of a node that is not on the main device: the device that it is on.
DEVICE_KEY = "frostfold_device"


def encoded(device: str) -> dict[str, Any]:
    kind, _, index = device.partition(":")
    return {"type": kind, "index": int(index) if index else None}


def device_name(kind: str, index: int | None) -> str:
    """A model that was exported without data is meant for the CPU."""
    return "cpu" if kind in ("cpu", "meta") else f"{kind}:{index or 0}"


def main_device(counts: Counter[str]) -> str:
    """Given how many values are on each: the most common one other than the CPU, if there is any."""
    return next((device for device, _ in counts.most_common() if device != "cpu"), "cpu")


def _name(device: Any) -> str:
    return device_name(device["type"], device.get("index"))


def _places(graph: Any, node: Any) -> list[Any]:
    """The device objects of a node's results and of its arguments."""
    results = (item for output in node["outputs"] for item in output.get("as_tensors", [output.get("as_tensor")]))
    given = (argument["arg"]["as_device"] for argument in node["inputs"] if "as_device" in argument["arg"])
    return [*(graph["tensor_values"][result["name"]]["device"] for result in results if result), *given]


def _inputs(graph: Any) -> dict[str, Any]:
    names = (value["as_tensor"]["name"] for value in graph["inputs"] if "as_tensor" in value)
    return {name: graph["tensor_values"][name]["device"] for name in names}


def move_to_cpu(graph: Any) -> tuple[str, dict[str, str]]:
    """Returns the main device, and the device of each input that is elsewhere."""
    main = main_device(Counter(_name(meta["device"]) for meta in graph["tensor_values"].values()))
    elsewhere = {name: _name(device) for name, device in _inputs(graph).items() if _name(device) != main}
    for scope in all_graphs(graph):
        for node in scope["nodes"]:
            places = _places(scope, node)
            if places and _name(places[0]) != main:
                custom = json.loads(node["metadata"].get("custom", "{}"))
                node["metadata"]["custom"] = json.dumps(custom | {DEVICE_KEY: _name(places[0])})
            for device in places:
                device.update(encoded("cpu"))
        for device in _inputs(scope).values():
            device.update(encoded("cpu"))
    return main, elsewhere


def move_from_cpu(graph: Any, main: str, elsewhere: Mapping[str, str]) -> None:
    """Undoes `move_to_cpu`, given what that returned."""
    for scope in all_graphs(graph):
        for name, device in _inputs(scope).items():
            device.update(encoded(elsewhere.get(name, main)))
        for node in scope["nodes"]:
            custom = json.loads(node["metadata"].pop("custom", "{}"))
            target = custom.pop(DEVICE_KEY, main)
            for device in _places(scope, node):
                device.update(encoded(target))
            if custom:
                node["metadata"]["custom"] = json.dumps(custom)

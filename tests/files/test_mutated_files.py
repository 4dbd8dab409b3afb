"""Seeded damage to a file's bytes and to its JSON. Each reader either opens it or names a cause."""

import json
import os
import random
import zipfile
from functools import partial

import pytest
from torch import nn
from torch.export import Dim

import frostfold
from tests.support import Model, randn, save

SEEDS = int(os.environ.get("FROSTFOLD_PROGRAMS", 200))
ODD_VALUES = [None, -1, 0, 7, 2**70, 1.5, "", "x", "s0", [], {}, [[]], True]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    model = Model(lambda m, x: m.linear(x).view(x.shape[0], 2, 2).chunk(2, 1)[0] * 2, linear=nn.Linear(4, 4))
    source = save(folder, model, randn(3, 4), dynamic=[{0: Dim("n")}])
    frostfold.optimize(source, folder / "external.pt2", weights="external")
    return folder


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damage_bytes(chance, copy):
    path = copy.with_suffix(".safetensors") if copy.stem == "external" and chance.random() < 0.5 else copy
    content = bytearray(path.read_bytes())
    for _ in range(chance.choice([1, 1, 8])):
        content[chance.randrange(len(content))] = chance.randrange(256)
    path.write_bytes(content)


def damage_json(chance, copy):
    chosen = chance.choice([*["models/model.json"] * 4, "weights_config.json", "frostfold.json"])
    with zipfile.ZipFile(copy) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(copy, "w") as damaged:
        for name, content in members.items():
            if name.endswith(chosen):
                holder, key = chance.choice(list(places(document := json.loads(content))))
                holder[key] = chance.choice(ODD_VALUES)
                if chance.random() < 0.2:
                    del holder[key]
                content = json.dumps(document)
            damaged.writestr(name, content)


def readers(original):
    check, diff = partial(frostfold.check, max_ops=9), partial(frostfold.diff, original)
    return [frostfold.inspect, check, diff, frostfold.load, frostfold.optimize]


def damaged_copy(folder, into, damage, seed):
    chance = random.Random(seed)
    original = folder / chance.choice(["model.pt2", "external.pt2"])
    for file in folder.glob(f"{original.stem}.*"):
        (into / file.name).unlink(missing_ok=True)  # it may still be mapped
        (into / file.name).write_bytes(file.read_bytes())
    damage(chance, into / original.name)
    return original, into / original.name


@pytest.mark.parametrize("damage", [damage_bytes, damage_json])
def test_damage_gives_one_line_or_no_error(folder, tmp_path, damage):
    messages = []
    for seed in range(SEEDS):
        original, copy = damaged_copy(folder, tmp_path, damage, seed)
        for reader in readers(original):
            try:
                reader(copy)
            except frostfold.FrostfoldError as error:
                messages.append(str(error))
    assert len(messages) > SEEDS
    assert not [message for message in messages if "\n" in message]

"""Seeded damage to a file's bytes and to its JSON. The reader either opens it or names a cause."""

import json
import random
import zipfile
from contextlib import suppress

import pytest
from torch import nn
from torch.export import Dim

import frostfold
from frostfold.archive.reader import read
from tests.support import Model, randn, save

ODD_VALUES = [None, -1, 0, 2**70, 1.5, "", "x", "s0", [], {}, [[]], True]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = Model(lambda m, x: m.linear(x).view(x.shape[0], 2, 2).chunk(2, 1)[0], linear=nn.Linear(4, 4))
    return save(tmp_path_factory.mktemp("original"), model, randn(3, 4), dynamic=[{0: Dim("n")}])


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damage_bytes(chance, source, copy):
    content = bytearray(source.read_bytes())
    for _ in range(chance.choice([1, 1, 8])):
        content[chance.randrange(len(content))] = chance.randrange(256)
    copy.write_bytes(content)


def damage_json(chance, source, copy):
    chosen = chance.choice(["models/model.json", "models/model.json", "weights_config.json"])
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(copy, "w") as damaged:
        for name in archive.namelist():
            content = archive.read(name)
            if name.endswith(chosen):
                holder, key = chance.choice(list(places(document := json.loads(content))))
                holder[key] = chance.choice(ODD_VALUES)
                if chance.random() < 0.2:
                    del holder[key]
                content = json.dumps(document)
            damaged.writestr(name, content)


@pytest.mark.parametrize("damage", [damage_bytes, damage_json])
def test_damage_gives_one_line_or_no_error(original, tmp_path, damage):
    messages = []
    for seed in range(300):
        damage(random.Random(seed), original, copy := tmp_path / f"{seed}.pt2")
        with suppress(frostfold.UnusableInput):
            frostfold.inspect(copy)
        try:
            read(copy)
        except frostfold.UnusableInput as error:
            messages.append(str(error))
    assert len(messages) > 150
    assert not [message for message in messages if "\n" in message]

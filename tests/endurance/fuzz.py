"""Feeds tcc's three parsers mutated input under a cap on memory and time, and fails on anything but a TccError."""

import argparse
import json
import random
import resource
import signal
import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import tcc
from tcc.cli.arrays import made_up_inputs
from tcc.frontend.pytorch.sources import open_source
from tcc.input_shapes import parse_input_shapes
from tcc.store import json_checksum

MORE_BYTES, SECONDS = 256 << 20, 5
SHAPES = [b"x:[1,3,24,24] mask:[batch,length=12]:int64", b"(2, 3):half; 4x5", b"y=[]:bool 7,8"]
ODD_BYTES = [
    b"[" * 999,
    b"9" * 30,
    b"99999",
    b"\xff\xff\xff\x7f",
    b"\0",
    b",1" * 40,
    b"=",
    "٣²".encode(),
    b"h\0",
    b"2a",
]
ODD_VALUES = [None, True, -1, 2**70, 1.5, "", "../x", "\0", "model.c", [], {}, [[]], ["//", 1], {"kind": "tuple"}]


class Model(nn.Module):
    def forward(self, x, mask):
        return x[0] * mask, x[1].sum()


def mutated(data, dice):
    for _ in range(dice.randint(1, 3)):
        start, other = dice.randrange(len(data) + 1), dice.randrange(len(data) + 1)
        patch = dice.choice([dice.randbytes(1), dice.choice(ODD_BYTES), data[other : other + dice.randrange(20)], b""])
        data = data[:start] + patch + data[start + dice.choice([0, 1, len(patch), 9]) :]
    return data


def with_a_wrong_value(text, dice):
    """With the checksum made right again, so that the fault gets past it."""
    manifest = json.loads(text)
    del manifest["sha256"]
    holders = [manifest]
    for holder in holders:
        holders += [
            x for x in (holder.values() if isinstance(holder, dict) else holder) if x and type(x) in (dict, list)
        ]
    holder = dice.choice(holders)
    key = dice.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if dice.random() < 0.2:
        del holder[key]
    else:
        holder[key] = dice.choice(ODD_VALUES)
    return json.dumps(manifest | {"sha256": json_checksum(manifest)}).encode()


def parsers(folder):
    """For each, a function that makes an input and one that reads it."""
    traced, saved = folder / "model.pt", folder / "model.tcc"
    torch.jit.trace(Model(), ((torch.ones(2, 3), torch.ones(4)), torch.ones(3))).save(traced)
    module = tcc.compile(
        lambda x, mask: {"y": (x[1:], 2)}, (torch.ones(3), torch.ones(2)), dynamic_shapes=({0: Dim("n")}, {})
    )
    module.save(saved)
    manifest = (saved / "manifest.json").read_bytes()
    with zipfile.ZipFile(traced) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}

    def read_manifest(data):
        (saved / "manifest.json").write_bytes(data)
        repr(tcc.load(saved))

    def read_traced_inputs(data):
        with zipfile.ZipFile(traced, "w") as archive:
            for name, content in (entries | {"model/traced_inputs.pkl": data}).items():
                archive.writestr(name, content)
        open_source(traced)

    def read_shapes(data):
        made_up_inputs(module, parse_input_shapes(data.decode(errors="surrogateescape")))

    return {
        "manifest": (lambda dice: dice.choice([mutated, with_a_wrong_value])(manifest, dice), read_manifest),
        "input shapes": (lambda dice: mutated(dice.choice(SHAPES), dice), read_shapes),
        "traced inputs": (lambda dice: mutated(entries["model/traced_inputs.pkl"], dice), read_traced_inputs),
    }


class TooSlow(BaseException):
    pass


def _give_up(*_):
    raise TooSlow


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000, help="for each parser")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _give_up)
    with tempfile.TemporaryDirectory() as folder:
        targets, dice, faults = parsers(Path(folder)), random.Random(arguments.seed), 0
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + MORE_BYTES,) * 2)
        for name, (make, read) in targets.items():
            outcomes = Counter()
            for _ in range(arguments.cases):
                data = make(dice)
                signal.setitimer(signal.ITIMER_PROF, SECONDS)
                try:
                    read(data)
                    outcomes["accepted"] += 1
                except tcc.TccError:
                    outcomes["refused"] += 1
                except (Exception, TooSlow) as error:
                    faults += 1
                    print(f"{name}: {error!r} on {data!r}")
            print(f"{name}: {outcomes['accepted']} accepted, {outcomes['refused']} refused")
    signal.setitimer(signal.ITIMER_PROF, 0)
    raise SystemExit(faults > 0)


if __name__ == "__main__":
    main()

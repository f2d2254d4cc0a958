"""Compiles each model of the zoo, compares it with eager, and writes the table for the docs.

python -m benchmarks.sweep [--table docs/models.md] [--resume] [NAME ...]
"""

import argparse
import json
import math
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_leaves

from benchmarks.zoo import ZOO

MATCHES, REFUSED, WRONG, CRASHED, SILENT = "matches", "refused", "wrong", "crashed", "silent"
TOLERANCE = 1e-4
RESULTS = Path("build/sweep.json")
Outcome = dict[str, Any]


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    gap = torch.where(a == b, 0, a.double() - b.double()).abs().max()
    return (gap / b.double().nan_to_num(posinf=0, neginf=0).abs().max()).item() if gap else 0.0


def judge(name: str, target: str = "c", winograd: bool = True) -> Outcome:
    import tcc
    from tcc.verify.pytorch.reference import assert_agrees

    model, inputs = ZOO[name].build()
    args, kwargs = (inputs, {}) if isinstance(inputs, tuple) else ((), inputs)
    try:
        module = tcc.compile(model, inputs, target=target, winograd=winograd)
    except tcc.TccError as error:
        return {"verdict": REFUSED, "note": str(error)}
    with torch.no_grad():
        ours, theirs = module(*args, **kwargs), model(*args, **kwargs)
    if type(ours) is not type(theirs):
        return {"verdict": WRONG, "note": f"returns {type(ours).__name__} for {type(theirs).__name__}"}
    pairs = [(a, b) for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True) if torch.is_tensor(b)]
    if any(b.is_floating_point() and b.numel() > 1 and not b.any() for _, b in pairs):
        return {"verdict": SILENT, "note": "an output of eager is all zeros, which would hide any fault before it"}
    error = max((distance(a, b) for a, b in pairs), key=lambda x: math.inf if math.isnan(x) else x)
    outcome = {"verdict": MATCHES, "kernels": len(module.kernels), "error": error}
    if not error <= TOLERANCE:
        smallest = min(x.abs().max().item() for _, x in pairs)
        try:
            assert_agrees(module, model, args, kwargs, rtol=0, atol=TOLERANCE * smallest)
            outcome["note"] = "about as close to float64 as eager is"
        except AssertionError as mismatch:
            is_rounding = winograd and judge(name, target, winograd=False)["verdict"] == MATCHES
            outcome |= {
                "verdict": WRONG,
                "note": "matches only with `winograd=False`" if is_rounding else str(mismatch),
            }
    return outcome


def record(name: str) -> Outcome:
    """Judges one model in a process of its own, so that a crash is a result, and keeps the outcome on disk."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            outcome = pool.submit(judge, name).result()
    except Exception as error:
        outcome = {"verdict": CRASHED, "note": f"{type(error).__name__}: {error}"}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(recorded() | {name: outcome}, indent=1))
    return outcome


def recorded() -> dict[str, Outcome]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def table(outcomes: dict[str, Outcome]) -> str:
    from tcc.codegen.c.machine import find_cpu

    counts = Counter(outcomes.get(name, {"verdict": "not run"})["verdict"] for name in ZOO)
    versions = ", ".join(
        f"{x.__name__} {x.__version__.partition('+')[0]}" for x in (torch, torchvision, timm, transformers, diffusers)
    )
    lines = [
        "# Models",
        "",
        f"Of {len(ZOO)} models, {counts.pop(MATCHES, 0)} match eager PyTorch on the C target"
        + "".join(f"; {verdict}: {count}" for verdict, count in counts.items())
        + f". `make models` runs the sweep and writes this page. It used {versions}.",
        "",
        "Each model is its library's own class, given to `tcc.compile` as it is, with random weights. Parameters that "
        "start as a constant are redrawn and batch norms are calibrated, so that no branch is silent. The image models "
        "have their full depth and width. The models of transformers and diffusers have small configurations. "
        "Those that generate have [a table of their own](generation-models.md).",
        "",
        "The error is the largest difference from eager, over the largest value of that output. A model matches if it "
        f"returns eager's output class and the error is at most {TOLERANCE:g}, or if it is within twice eager's "
        "distance of a float64 run. Some models magnify rounding a thousandfold with these weights, and eager's own "
        f"rounding depends on the CPU. This page is from `{find_cpu().name}`.",
    ]
    for library in dict.fromkeys(entry.library for entry in ZOO.values()):
        lines += ["", f"## {library}", "", "| model | setting | result | kernels | error |", "|---|---|---|--:|--:|"]
        for name in sorted(name for name, entry in ZOO.items() if entry.library == library):
            outcome = outcomes.get(name, {"verdict": "not run"})
            note = " ".join(outcome.get("note", "").replace("|", "/").split())[:200]
            error = f"{outcome['error']:.0e}" if "error" in outcome else ""
            cells = f"`{name}`", ZOO[name].setting, outcome["verdict"] + (note and f": {note}")
            lines.append(f"| {' | '.join(cells)} | {outcome.get('kernels', '')} | {error} |")
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the models to run; all by default")
    parser.add_argument("--resume", action="store_true", help=f"skip those that match in {RESULTS}")
    parser.add_argument("--table", type=Path, help="the Markdown file to write")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ZOO):
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(ZOO)}")
    for name in options.names or ZOO:
        if not (options.resume and recorded().get(name, {}).get("verdict") == MATCHES):
            print(name, *record(name).values(), flush=True)
    if options.table:
        options.table.write_text(table(recorded()))
    sys.exit(any(recorded()[name]["verdict"] in (WRONG, CRASHED, SILENT) for name in options.names or ZOO))


if __name__ == "__main__":
    main()

"""Runs the node tests of the installed onnx package through tcc and ONNX Runtime, and writes the docs' table.

python -m benchmarks.onnx_nodes [--engines tcc,onnxruntime,interpreter,batched] [--only REGEX] [--docs docs/onnx.md]

`tcc` builds a module for each case, as a user would. `batched` builds one for many cases, which is far quicker.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tcc import onnx_backend
from tcc.compiler import compile_program
from tcc.module import Module
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.graph import Graph
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.program import Entry, Slot
from tcc.relay_ir.verifier import verify
from tcc.verify.onnx.engines import runtime_session

Arrays = list[np.ndarray]
Run = Callable[[list[Any]], Sequence[Any]]
PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "wrong", "crashed"
MISTAKEN = (
    *("test_dft_inverse", "test_dft_inverse_opset19"),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
"""These expect what the specification does not, as docs/onnx.md explains. They still count."""
_DRAWN = ("test_bernoulli", "test_training_dropout")  # they expect the numbers that numpy happened to draw
_BATCH = 100
_START, _END = "<!-- node tests: start -->", "<!-- node tests: end -->"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


@cache
def node_tests() -> list[TestCase]:
    with warnings.catch_warnings():
        # The cases compute their expected values as they load, and some overflow on purpose.
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if not case.name.startswith(_DRAWN)]


def interpreted(program: Entry, run: Callable[[Graph, Arrays], Arrays] = interpret) -> Callable[..., Any]:
    """Stands in for a compiled module, which tests the importer alone, and much faster."""
    verify(program.graph)

    def call(*inputs: Any) -> Any:
        arrays = [x for given in inputs for x in (given if isinstance(given, list) else [given]) if x is not None]
        outputs = run(program.graph, arrays)

        def fill(tree: Any) -> Any:
            return np.asarray(outputs[tree.index]) if isinstance(tree, Slot) else tree and type(tree)(map(fill, tree))

        return fill(program.signature.returns)

    return call


def _load_onnxruntime(model: onnx.ModelProto) -> Run:
    session = runtime_session(model, threads=1)
    return lambda inputs: session.run(None, {x.name: value for x, value in zip(model.graph.input, inputs, strict=True)})


LOADERS: dict[str, Callable[[onnx.ModelProto], Run]] = {
    "tcc": lambda model: onnx_backend.prepare(model).run,
    "interpreter": lambda model: onnx_backend.PreparedModel(model, interpreted).run,
    "onnxruntime": _load_onnxruntime,
}


def _arrays(values: Sequence[Any]) -> list[Any]:
    def one(x: Any) -> Any:
        return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)

    return [_arrays(x) if isinstance(x, list) else None if x is None else one(x) for x in values]


def _flat(values: Sequence[Any]) -> list[Any]:
    """ONNX's own comparison does not check the length of a sequence, so here that becomes an element."""
    return [part for x in values for part in ([np.array(len(x)), *_flat(x)] if isinstance(x, list) else [x])]


def judge(engine: str, cases: Sequence[TestCase]) -> dict[str, Outcome]:
    if engine == "batched":
        batches = (_judge_batch(cases[start : start + _BATCH]) for start in range(0, len(cases), _BATCH))
        return {name: outcome for batch in batches for name, outcome in batch.items()}
    refusal = Exception if engine == "onnxruntime" else TccError
    return {case.name: _judge_case(case, LOADERS[engine], refusal) for case in cases}


def _judge_case(case: TestCase, load: Callable[[onnx.ModelProto], Run], refusal: type[Exception] = TccError) -> Outcome:
    """By ONNX's own comparison, with the case's tolerances."""
    assert case.model is not None and case.data_sets is not None
    try:
        run = load(case.model)
        pairs = [(_flat(_arrays(expected)), _flat(run(_arrays(inputs)))) for inputs, expected in case.data_sets]
    except Exception as error:
        is_refusal = isinstance(error, refusal) and not str(error).startswith("the C compiler")
        return Outcome(REFUSED if is_refusal else CRASHED, f"{type(error).__name__}: {error}")
    try:
        for expected, actual in pairs:
            Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
    except AssertionError as error:
        return Outcome(WRONG, str(error))
    return Outcome(PASSED)


class _Batch:
    """Loads models that run on the interpreter until `build` makes them the entries of one module."""

    def __init__(self) -> None:
        self._models: dict[int, onnx_backend.PreparedModel] = {}
        self._entries: dict[Graph, Entry] = {}
        self._module: Module | None = None

    def load(self, model: onnx.ModelProto) -> Run:
        if id(model) not in self._models:
            self._models[id(model)] = onnx_backend.PreparedModel(model, self._add)
        return self._models[id(model)].run

    def build(self) -> None:
        self._module = compile_program(*self._entries.values()) if self._entries else None

    def _add(self, entry: Entry) -> Callable[..., Any]:
        self._entries[entry.graph] = replace(entry, name=f"case{len(self._entries)}")
        return interpreted(entry, self._run)

    def _run(self, graph: Graph, arrays: Arrays) -> Arrays:
        return (
            self._module.methods[self._entries[graph].name].run(*arrays) if self._module else interpret(graph, arrays)
        )


def _judge_batch(cases: Sequence[TestCase]) -> dict[str, Outcome]:
    """A case must pass on the interpreter, and then as C. If the build fails, each is built alone to find the cause."""
    batch = _Batch()
    outcomes = {case.name: _judge_case(case, batch.load) for case in cases}
    passed = [case for case in cases if outcomes[case.name].verdict == PASSED]
    try:
        batch.build()
    except Exception:
        alone = judge("tcc", passed)
        if all(outcome.verdict == PASSED for outcome in alone.values()):
            raise
        return outcomes | alone
    return outcomes | {case.name: _judge_case(case, batch.load) for case in passed}


def _operators(cases: Sequence[TestCase]) -> dict[str, str]:
    """The operator that each case tests. An expanded case holds that operator's function body instead."""
    last = {case.name: case.model.graph.node[-1].op_type for case in cases if case.model}
    return {name: last.get(name.partition("_expanded")[0], operator) for name, operator in last.items()}


def table(cases: Sequence[TestCase], outcomes: dict[str, dict[str, Outcome]]) -> str:
    import onnxruntime

    titles = {"batched": "tcc", "onnxruntime": f"ONNX Runtime {onnxruntime.__version__}"}
    lines = [
        f"With onnx {onnx.__version__}, of {len(cases)} cases:",
        "",
        "| engine | passed | refused | wrong | crashed |",
    ]
    lines.append("|---|--:|--:|--:|--:|")
    for engine, results in outcomes.items():
        counts = Counter(outcome.verdict for outcome in results.values())
        cells = " | ".join(str(counts[verdict]) for verdict in (PASSED, REFUSED, WRONG, CRASHED))
        lines.append(f"| {titles.get(engine, engine)} | {cells} |")
    operators = _operators(cases)
    totals = Counter(operators.values())
    passed = [Counter(operators[name] for name, x in each.items() if x.verdict == PASSED) for each in outcomes.values()]
    whole = [name for name in sorted(totals) if passed[0][name] == totals[name]]
    lines += ["", f"tcc passes every case of these {len(whole)} operators: {', '.join(whole)}.", "", "The others:", ""]
    lines += [
        f"| operator | cases | {' | '.join(titles.get(x, x) for x in outcomes)} |",
        "|---|--:|" + "--:|" * len(passed),
    ]
    for name in sorted(totals.keys() - set(whole)):
        lines.append(f"| {name} | {totals[name]} | {' | '.join(str(counts[name]) for counts in passed)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", default="batched,onnxruntime")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--docs", type=Path, help="the page whose table to rewrite")
    options = parser.parse_args()
    cases = [case for case in node_tests() if re.search(options.only, case.name)]
    outcomes = {engine: judge(engine, cases) for engine in options.engines.split(",")}
    for engine, results in outcomes.items():
        for name, outcome in results.items():
            if outcome.verdict != PASSED and engine != "onnxruntime":
                print(engine, outcome.verdict, name, " ".join(outcome.detail.split())[:200])
    text = table(cases, outcomes)
    print(text)
    if options.docs:
        before, _, rest = options.docs.read_text().partition(_START)
        options.docs.write_text(f"{before}{_START}\n{text}\n{_END}{rest.partition(_END)[2]}")
    ours = (pair for engine, results in outcomes.items() if engine != "onnxruntime" for pair in results.items())
    return any(outcome.verdict in (WRONG, CRASHED) and name not in MISTAKEN for name, outcome in ours)


if __name__ == "__main__":
    sys.exit(main())

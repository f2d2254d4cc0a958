"""Runs the node tests of the installed onnx package through tcc and ONNX Runtime, and writes the docs' table.

python -m benchmarks.onnx_nodes [--engines tcc,onnxruntime,interpreter] [--only REGEX] [--docs docs/onnx.md]
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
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
from tcc.relay_ir.errors import TccError
from tcc.relay_ir.interpreter import interpret
from tcc.relay_ir.program import Entry, Slot
from tcc.relay_ir.verifier import verify
from tcc.verify.onnx.engines import runtime_session

Run = Callable[[list[Any]], Sequence[Any]]
PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "wrong", "crashed"
MISTAKEN = (
    *("test_dft_inverse", "test_dft_inverse_opset19"),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
"""These expect what the specification does not, as docs/onnx.md explains. They still count."""
_START, _END = "<!-- node tests: start -->", "<!-- node tests: end -->"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


@cache
def node_tests() -> list[TestCase]:
    with warnings.catch_warnings():
        # The cases compute their expected values as they load, and some overflow on purpose.
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def interpreted(program: Entry) -> Callable[..., Any]:
    """Stands in for a compiled module, which tests the importer alone, and much faster."""
    verify(program.graph)

    def call(*inputs: Any) -> Any:
        arrays = [x for given in inputs for x in (given if isinstance(given, list) else [given]) if x is not None]
        outputs = interpret(program.graph, arrays)

        def fill(tree: Any) -> Any:
            return np.asarray(outputs[tree.index]) if isinstance(tree, Slot) else tree and type(tree)(map(fill, tree))

        return fill(program.signature.returns)

    return call


def _load_onnxruntime(model: onnx.ModelProto) -> Run:
    session = runtime_session(model, threads=1)
    return lambda inputs: session.run(None, {x.name: value for x, value in zip(model.graph.input, inputs, strict=True)})


ENGINES: dict[str, tuple[Callable[[onnx.ModelProto], Run], type[Exception]]] = {
    "tcc": (lambda model: onnx_backend.prepare(model).run, TccError),
    "interpreter": (lambda model: onnx_backend.PreparedModel(model, interpreted).run, TccError),
    "onnxruntime": (_load_onnxruntime, Exception),
}
"""How each engine loads a model, and the error by which it refuses one."""


def _arrays(values: Sequence[Any]) -> list[Any]:
    def one(x: Any) -> Any:
        return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)

    return [_arrays(x) if isinstance(x, list) else None if x is None else one(x) for x in values]


def _flat(values: Sequence[Any]) -> list[Any]:
    """ONNX's own comparison does not check the length of a sequence, so here that becomes an element."""
    return [part for x in values for part in ([np.array(len(x)), *_flat(x)] if isinstance(x, list) else [x])]


def judge(engine: str, case: TestCase) -> Outcome:
    """By ONNX's own comparison, with the case's tolerances."""
    load, refusal = ENGINES[engine]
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


def _operators(cases: Sequence[TestCase]) -> dict[str, str]:
    """The operator that each case tests. An expanded case holds that operator's function body instead."""
    last = {case.name: case.model.graph.node[-1].op_type for case in cases if case.model}
    return {name: last.get(name.partition("_expanded")[0], operator) for name, operator in last.items()}


def table(cases: Sequence[TestCase], outcomes: dict[str, dict[str, Outcome]]) -> str:
    import onnxruntime

    titles = {"onnxruntime": f"ONNX Runtime {onnxruntime.__version__}"}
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
    parser.add_argument("--engines", default="tcc,onnxruntime")
    parser.add_argument("--only", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--docs", type=Path, help="the page whose table to rewrite")
    options = parser.parse_args()
    cases = [case for case in node_tests() if re.search(options.only, case.name)]
    outcomes: dict[str, dict[str, Outcome]] = {engine: {} for engine in options.engines.split(",")}
    for engine, results in outcomes.items():
        for case in cases:
            results[case.name] = outcome = judge(engine, case)
            if outcome.verdict != PASSED and engine != "onnxruntime":
                print(engine, outcome.verdict, case.name, " ".join(outcome.detail.split())[:200], flush=True)
    text = table(cases, outcomes)
    print(text)
    if options.docs:
        before, _, rest = options.docs.read_text().partition(_START)
        options.docs.write_text(f"{before}{_START}\n{text}\n{_END}{rest.partition(_END)[2]}")
    ours = (pair for engine, results in outcomes.items() if engine != "onnxruntime" for pair in results.items())
    return any(outcome.verdict in (WRONG, CRASHED) and name not in MISTAKEN for name, outcome in ours)


if __name__ == "__main__":
    sys.exit(main())

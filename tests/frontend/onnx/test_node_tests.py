"""The node tests of the installed onnx package: all on the interpreter and as generated C."""

import pytest

from benchmarks.onnx_nodes import MISTAKEN, PASSED, REFUSED, judge, node_tests

SHARES = 4
# Cases that may be refused: strings, other domains, and rare operators.
REFUSABLE = (
    *("test_string", "test_strnorm", "test_regex", "test_equal_string", "test_tfidf", "test_image_decoder"),
    *("test_ai_onnx_ml", "test_adam", "test_adagrad", "test_momentum", "test_nesterov"),
    *("test_dequantizepacked", "test_dequantize_packed"),
)


def failures(engine, cases):
    outcomes = judge(engine, [case for case in cases if case.name not in MISTAKEN])
    return {
        name: outcome
        for name, outcome in outcomes.items()
        if outcome.verdict != PASSED and not (outcome.verdict == REFUSED and name.startswith(REFUSABLE))
    }


@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests_pass_or_are_refused(share):
    # Neighbours stay together, since they have many kernels in common.
    cases = node_tests()
    assert len(cases) > 1000
    assert failures("batched", cases[share * len(cases) // SHARES : (share + 1) * len(cases) // SHARES]) == {}


def test_node_tests_pass_through_the_back_end():
    assert failures("tcc", node_tests()[::150]) == {}

"""The node tests of the installed onnx package: all on the interpreter, and some as C. `make onnx-sweep` builds all."""

from benchmarks.onnx_nodes import MISTAKEN, PASSED, REFUSED, judge, node_tests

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


def test_node_tests_pass_or_are_refused():
    # One test, so that only one worker spends the seconds that loading the cases takes.
    cases = node_tests()
    assert len(cases) > 1000
    assert failures("interpreter", cases) == {}
    assert failures("batched", cases[::15]) == {}
    assert failures("tcc", cases[::150]) == {}

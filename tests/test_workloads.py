"""The reference workloads at small sizes, and the operator benchmark. `make workloads` runs every row at full size."""

import json
from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.operators.__main__ import main
from benchmarks.operators.cases import build, forward, read_rows
from benchmarks.operators.replay import PER_BUILD, WORKLOADS, check, failures, select

ROWS = select(small=True)


def one_of_each(workload):
    """A row for each operator. They take turns at the shapes."""
    groups = defaultdict(list)
    for row in ROWS:
        if row.workload == workload:
            groups[row.operator, row.detail.partition("act_type=")[2]].append(row)
    return [group[number % len(group)] for number, group in enumerate(groups.values())]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_rows_match_eager(workload):
    rows = [row for row in ROWS if row.workload == workload][::3] if workload == "aten" else []
    assert not "\n".join(failures(rows + one_of_each(workload), "c", PER_BUILD))


def test_rows_match_eager_on_the_simulator():
    rows = [*one_of_each("aten"), *one_of_each("quantize"), *one_of_each("opperf")[::12], *one_of_each("tensor")[::8]]
    assert not "\n".join(failures(rows, "cuda-sim", PER_BUILD))


def test_no_row_is_left_out():
    logged = read_rows("opperf.jsonl")
    assert (len(logged), sum(row["has_backward"] for row in logged)) == (293, 164)
    runs = [len(row["inputs"]["lhs"]) if row["op"].startswith(("broadcast", "elemwise")) else 1 for row in logged]
    expected = [(row["op"], row["has_backward"]) for row, count in zip(logged, runs, strict=True) for _ in range(count)]
    assert [(row.operator, row.differentiated > 0) for row in ROWS if row.workload == "opperf"] == expected
    assert [sum(row.workload == each for row in ROWS) for each in ("aten", "quantize", "tensor")] == [100, 7, 46]


@pytest.mark.parametrize("pattern", ["aten upsample_bicubic2d", "opperf abs", "opperf Dropout", "opperf sample_normal"])
def test_a_wrong_result_is_noticed(pattern):
    case = forward(select(pattern, small=True)[0])
    with pytest.raises(AssertionError):
        check(case, build(replace(case, model=lambda *inputs: case.model(*inputs) * 1.5)))


def test_the_benchmark_reports_and_compares(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.operators.__main__.keep_freed_memory", lambda: None)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("benchmarks.operators.report._SHORTEST_MS", 0)
    assert not main(["time", "--small", "--only", r"opperf (sin|Flatten) data=\[35", "--out", str(tmp_path / "run")])
    view, sine, gradient = json.loads((tmp_path / "run.json").read_text())["measurements"]
    assert (view["is_view"], sine["is_view"], gradient["direction"]) == (True, False, "backward")
    size = 35 * 35 * 4
    assert (sine["traffic"], sine["eager_bytes"], gradient["tcc_bytes"]) == (2 * size, size, size)
    assert "| sin | data=[35,35] |" in (tmp_path / "run.md").read_text()
    assert "| opperf | 2 |" in capsys.readouterr().out
    assert not main(["compare", *[str(tmp_path / "run.json")] * 2])
    assert "over 2 passes: tcc 1.00×" in capsys.readouterr().out

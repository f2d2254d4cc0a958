"""A slice of the random graphs on each kind of vector. `make graphs` runs a thousand."""

import pytest

from tcc.codegen.c.machine import CPUS, missing_features
from tests.sweeps.graphs import WIDE, compiler, draw_graphs, failures


@pytest.mark.parametrize(("cpu", "count", "seed"), [(None, 60, 0), ("x86-64-v2", 25, 1), (WIDE.name, 25, 2)])
def test_random_graphs_match_eager(cpu, count, seed):
    if cpu and missing_features(CPUS.get(cpu, WIDE).features):
        pytest.skip(f"this machine cannot run {cpu}")
    graphs = draw_graphs(count, seed)
    assert len(graphs) == count
    assert not "\n".join(failures(graphs, compiler(cpu)))

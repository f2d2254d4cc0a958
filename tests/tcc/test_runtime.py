"""The C runtime under a model written directly in C: threads, state, faults, forks, and what is left behind."""

import gc
import os
import pickle
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import tcc
from tcc.codegen.artifact import Artifact, Kernel, Memory
from tcc.codegen.c.toolchain import RUNTIME, find_compiler
from tcc.codegen.memory.storage import Storage
from tcc.codegen.tools import INTERFACE
from tcc.compiler import build_module
from tcc.relay_ir.dtypes import INT64
from tcc.relay_ir.graph import Graph, Op, TensorType, placeholder
from tcc.relay_ir.ops.measures import measure
from tcc.relay_ir.program import Entry, Program, Result, Role, Signature, Slot, State, Update
from tcc.relay_ir.symbolic import Symbol
from tcc.targets import find_target

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Selection(Op):
    count: Symbol

    def infer(self, x):
        return TensorType(x.dtype, (self.count,))


def build(threads, remark=""):
    """Each remark makes another library."""
    n = Symbol("n", 0, None, 10)
    inputs = placeholder("x", INT64, [n]), placeholder("rounds", INT64, []), placeholder("calls", INT64, [])
    outputs = inputs[0], Selection(measure(inputs[1], 5))(inputs[0]), inputs[2]
    results = tuple(Result(f"output{i}", INT64, y.shape, (1,) * y.rank, 0, i) for i, y in enumerate(outputs))
    arguments = {"x": Slot(0), "rounds": Slot(1, is_number=True)}
    signature = Signature(arguments, ("x", "rounds"), {}, results, (Slot(0), Slot(1), Slot(2, is_number=True)))
    roles = (Role.ARGUMENT, Role.ARGUMENT, State(np.array(100))), (*[Role.BUFFER] * 3, Update(2))
    program = Program((Entry(Graph(inputs, (*outputs, inputs[2])), signature, *roles, (n,)),))
    source, kernels = (HERE / "rounds.c").read_text() + f"/* {remark} */", (Kernel("turn", ()),)
    artifact = Artifact(source, 1, Storage(program.state), kernels, (Memory(n * 8, 8),))
    return build_module(program, artifact, find_target("c"), threads)


def check(module, n, rounds):
    x = torch.arange(n) ** 2
    result, odd, calls = module(x, rounds)
    expected = x.roll(-rounds) + rounds
    assert torch.equal(result, expected)
    assert torch.equal(odd, expected[expected % 2 == 1])
    return calls


def thread_ids():
    return set(Path("/proc/self/task").iterdir())


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def resources():
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    return *(len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd")), maps.count(".tcc/")


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
def test_every_task_runs_once_before_the_next_launch(threads):
    module = build(threads)
    for n in (0, 1, 2, 3, 64, 1001, 200_000, 7):
        check(module, n, 31)


def test_state_belongs_to_a_context_and_survives_pickling():
    module = build(1)
    assert [check(module, 3, 1) for _ in range(2)] == [101, 102]
    assert (check(module.context(), 3, 1), check(pickle.loads(pickle.dumps(module)), 3, 1)) == (101, 103)
    module.reset()
    assert check(module, 3, 1) == 101


def test_a_fault_in_any_thread_is_raised_and_then_forgotten():
    module = build(2)
    with pytest.raises(IndexError, match="out of range") as caught:
        module(torch.tensor([1] * 999 + [-5]), 1)
    assert isinstance(caught.value, tcc.TccError)
    check(module, 1000, 1)


def test_callers_on_many_threads_get_their_own_results():
    module = build(2)
    with ThreadPoolExecutor(8) as pool:
        calls = list(pool.map(lambda n: check(module, n % 90, 1 + n % 7), range(1000)))
    assert sorted(calls) == list(range(101, 1101))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    module, x = build(3), np.arange(500)
    module(x, 1)
    if not (child := os.fork()):
        right = np.array_equal(module(x, 9)[0], np.roll(x, -9) + 9)
        os._exit(0 if right and len(list(Path("/proc/self/task").iterdir())) == 3 else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_idle_workers_sleep_and_are_all_woken():
    def asleep():
        return sum("State:\tS" in (worker / "status").read_text() for worker in workers)

    before, module = thread_ids(), build(7)
    module(np.arange(1), 1)
    assert thread_ids() <= before
    module(np.arange(100), 1)
    workers = thread_ids() - before
    wait_until(lambda: asleep() == len(workers) == 6)
    gates = np.full(7, -1)
    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(module, gates, 1)
        try:
            wait_until(lambda: not asleep())
        finally:
            gates[:] = 0
        assert call.result()[0].tolist() == [1] * 7


def test_modules_that_take_turns_share_their_workers_and_outlive_each_other():
    before, first, second = thread_ids(), build(11), build(11, "another")
    for module in (first, second, second.context(), first.context()):
        check(module, 100, 3)
    assert len(thread_ids() - before) == 10
    del first, module
    gc.collect()
    wait_until(lambda: thread_ids() <= before)
    check(second, 100, 3)


def test_calls_that_overlap_divide_the_threads():
    threads = 2 * len(os.sched_getaffinity(0)) + 6
    first, second, x = build(threads), build(threads, "another"), np.arange(-1, 2 * threads)
    with ThreadPoolExecutor(1) as caller:
        caller.submit(int).result()
        before, call = thread_ids(), caller.submit(first, x, 1)
        try:
            wait_until(lambda: len(thread_ids() - before) == threads - 1)
            before = thread_ids()
            check(second, 2 * threads, 3)
            assert len(thread_ids() - before) == threads // 2 - 1
        finally:
            x[0] = 0
        assert np.array_equal(call.result()[0], np.roll(x, -1) + 1)


def test_dropped_modules_leave_no_threads_files_or_mappings(tmp_path):
    build(1).save(tmp_path / "m.tcc")
    before = resources()
    for _ in range(200):
        tcc.load(tmp_path / "m.tcc", threads=3)(np.arange(50), 2)
    assert all(now <= then for now, then in zip(resources(), before, strict=True))


def test_the_number_of_threads_follows_the_setting_and_the_affinity_mask(monkeypatch):
    module = build(None)
    monkeypatch.setenv("TCC_NUM_THREADS", "7")
    assert (module.context().threads, module.context(threads=3).threads) == (7, 3)
    monkeypatch.setenv("TCC_NUM_THREADS", "many")
    with pytest.raises(tcc.TccError, match="TCC_NUM_THREADS"):
        module.context()
    monkeypatch.delenv("TCC_NUM_THREADS")
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(cores)})
        assert module.context().threads == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_a_profile_counts_each_kernel_and_leaves_the_state_alone():
    module = build(2)
    ((kernel, seconds),) = module.profile(np.arange(1000), np.array(3))
    assert (kernel.name, seconds > 0, check(module, 1, 1)) == ("turn", True, 101)


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_two_models_in_one_program_are_clean_under_sanitizers(sanitizer, tmp_path):
    compiler, objects = find_compiler(), []
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread"]
    for prefix in ("first", "second"):
        for source in (HERE / "rounds.c", RUNTIME / "tcc_runtime.c"):
            objects.append(tmp_path / f"{prefix}_{source.stem}.o")
            compiler.run(
                *flags, f"-DTCC_PREFIX={prefix}", "-I", RUNTIME, "-I", INTERFACE, "-c", source, "-o", objects[-1]
            )
    compiler.run(*flags, "-I", RUNTIME, "-I", INTERFACE, HERE / "rounds_main.c", *objects, "-o", tmp_path / "main")
    result = subprocess.run([tmp_path / "main"], capture_output=True, text=True)
    if "unexpected memory mapping" in result.stderr:
        pytest.skip("this compiler's ThreadSanitizer does not know this kernel's address space")
    assert (result.returncode, result.stdout, result.stderr) == (0, "225 calls\n", "")

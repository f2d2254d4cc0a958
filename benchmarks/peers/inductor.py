"""Inductor with frozen weights, by default and with `max-autotune`, compiled ahead of time so that it can be kept."""

import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cases import Case, Runner, cached, example, read_sample


def variants(case: Case) -> list[str]:
    return ["default", "max-autotune"]


def load(case: Case, variant: str) -> Runner:
    import torch
    import torch._inductor

    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    x = torch.from_numpy(read_sample(case).input)
    path = case.path("torch", f"{case.setting}-{variant}.pt2")
    model = None if path.exists() else example(case)[0]
    started = time.perf_counter()
    cached(path, partial(_compile, case, variant, model, x))
    # The loader alone: the Python wrapper round it parses the layout of the arguments at each call.
    loader = torch._inductor.aoti_load_package(str(path), run_single_threaded=True).loader
    return Runner(partial(loader.run, [x]), started, unwrap=lambda outputs: outputs[0].float())


def _compile(case: Case, variant: str, model: Any, x: Any, path: Path) -> None:
    import torch
    from torch._inductor.utils import fresh_cache

    options = {"freezing": True, "max_autotune": variant == "max-autotune"}
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=case.precision == "bf16")
    with fresh_cache() if case.cold else nullcontext(), torch._inductor.config.patch(options), autocast:
        torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path=str(path))

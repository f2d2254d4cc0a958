"""Torchvision's detectors compile as they are, and their saved modules find what eager finds."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tcc
from tests.dynamic.detectors import DETECTORS, detector, images

WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None
import tcc
module = tcc.load(sys.argv[1])
pickle.dump([module.run(image) for image in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""
QUICK = "ssdlite", "plain", "c"
CASES = [(name, form, "c") for name in DETECTORS for form in ("plain", "scripted")]
CASES += [("faster_rcnn", "scripted", "cuda-sim")]


@pytest.mark.filterwarnings("ignore:.*in scripting")
@pytest.mark.parametrize(
    ("name", "form", "target"), [QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in CASES if x != QUICK)]
)
def test_a_saved_detector_agrees_with_eager(name, form, target, tmp_path):
    model = torch.jit.script(detector(name)) if form == "scripted" else detector(name)
    tcc.compile(model, (images(0),), target=target).save(tmp_path / "m")
    inputs = [images(seed) for seed in (1, None, 2)]
    command, given = [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "m"], [image.numpy() for (image,) in inputs]
    found = pickle.loads(subprocess.run(command, input=pickle.dumps(given), stdout=subprocess.PIPE, check=True).stdout)
    expected = [tree_leaves(model(each)) for each in inputs]
    assert [len(each[0]) > 0 for each in expected] == [True, False, True]
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close([*map(torch.from_numpy, tree_leaves(ours))], theirs, atol=1e-3, rtol=1e-3)

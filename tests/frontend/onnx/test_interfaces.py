"""The back-end interface, `verify_model` and the command line, on ONNX models."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import tcc
from benchmarks.onnx_nodes import interpreted
from tcc import onnx_backend
from tcc.verify.onnx.reference import OnnxReference
from tcc.verify.trial import Trial
from tests.frontend.onnx.models import assert_close, floats, parse, reference

LAYER = "(float[batch, 3] x) => (float[batch, 4] y, float[batch, 4] z) { z = MatMul(x, w)  y = HardSwish(z) }"

# Setting a module to None makes importing it fail.
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import tcc
from tcc.cli import main

for line in sys.argv[1:]:
    sys.argv = ["tcc", *line.split()]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, line
tcc.verify_model("model.onnx", targets="c")
"""


def assert_agrees(module, model, inputs):
    """Gives the name of the engine."""
    Trial(engine := OnnxReference(model, inputs, is_made_up=False)).judge_example(module)
    return engine.name


def layer(seed=0):
    return parse(LAYER, w=floats(3, 4, seed=seed))


def test_back_end_specialises_only_on_inputs_that_decide_a_shape():
    model = parse("(float[n] x, int64[2] shape, int64 k) => (float[] y) { t = Reshape(x, shape)  y = Trilu(t, k) }")
    programs = []
    prepared = onnx_backend.PreparedModel(model, lambda program: programs.append(program) or interpreted(program))
    for seed, (shape, k) in enumerate([((2, 3), 0), ((2, 3), 1), ((3, 2), 1), ((2, 3), -1)]):
        x = floats(6, seed=seed)
        assert_close(prepared.run([x, np.array(shape), np.array(k)])["y"], [np.triu(x.reshape(shape), k)])
    assert (prepared.specialised, len(programs)) == ({"shape"}, 2)


def test_back_end_runs_a_node():
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Sub", ["a", "b"], ["y"]), [floats(2, 3), floats(3)])
    assert_close(y, [floats(2, 3) - floats(3)])


def test_back_end_gives_arrays_where_the_module_takes_none_and_torch_is_imported():
    pytest.importorskip("torch")
    codes = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.UINT64, onnx.TensorProto.BOOL
    ports = "bfloat16[2] a, float8e4m3fn[2] b, uint64[2] c, bool[2] d, float e, seq(float8e4m3fn[2]) f"
    casts = " ".join(f"{name} = Cast<to={code}>(w)" for name, code in zip("abcd", codes, strict=True))
    rest = "e = ReduceSum<keepdims=0>(w)  f = SequenceConstruct(b)"
    *results, e, (f,) = onnx_backend.run_model(parse(f"() => ({ports}) {{ {casts} {rest} }}", w=np.float32([0, 3])), [])
    expected = [np.float32([0, 3]).astype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in codes]
    for ours, theirs in zip([*results, e, f], [*expected, np.array(3, np.float32), expected[1]], strict=True):
        assert (type(ours), ours.dtype, ours.tolist()) == (np.ndarray, theirs.dtype, theirs.tolist())


def test_back_end_gives_arrays_where_every_input_is_specialised():
    pytest.importorskip("torch")
    (y,) = onnx_backend.run_node(onnx.helper.make_node("ConstantOfShape", ["shape"], ["y"]), [np.array([1, 2])])
    assert (type(y), y.tolist()) == (np.ndarray, [[0, 0]])


@pytest.mark.parametrize("declared", ["float8e4m3fn", "uint8"])
def test_back_end_does_not_take_one_narrow_type_for_another(declared):
    x = np.ones(2, onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E5M2))
    with pytest.raises(tcc.TccError, match="'x' has dtype float8_e5m2, but the model declares"):
        onnx_backend.run_model(parse(f"({declared}[2] x) => (float[2] y) {{ y = Cast<to=1>(x) }}"), [x])


def test_back_end_refuses_an_unknown_device():
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    with pytest.raises(tcc.TccError, match="'TPU'"):
        onnx_backend.prepare(layer(), "TPU")


def test_inputs_and_outputs_keep_their_names_and_the_model_is_unchanged():
    model = layer()
    module = tcc.compile(model, {"x": floats(2, 3)})
    assert [[spec.name for spec in specs] for specs in (module.inputs, module.outputs)] == [["x"], ["y", "z"]]
    assert_close(module(x=floats(2, 3)), reference(model, floats(2, 3)))
    assert model == layer()


def test_outputs_may_be_inputs_constants_or_each_other():
    model = parse(
        "(float[2] x) => (float[2] x, float[2] w, float[2] a, float[2] b) { a = Neg(x)  b = Identity(a) }", w=floats(2)
    )
    x = floats(2, seed=1)
    results = tcc.compile(model)(x)
    assert_close(results, [x, floats(2), -x, -x])
    assert not np.shares_memory(results[0], x) and not np.shares_memory(results[2], results[3])


@pytest.mark.parametrize("engine", ["ONNX Runtime", "ONNX's reference evaluator"])
def test_verification_notices_other_weights(engine, monkeypatch):
    if engine != "ONNX Runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    module, inputs = tcc.compile(layer(), floats(2, 3)), {"x": floats(2, 3)}
    assert assert_agrees(module, layer(), inputs) == engine
    with pytest.raises(AssertionError, match=f"output 'y' differs from {engine}"):
        assert_agrees(module, layer(seed=1), inputs)


def test_verify_model_takes_onnx():
    tcc.verify_model(layer(), floats(2, 3), targets="c")
    with pytest.raises(AssertionError, match="on target 'c'"):
        tcc.verify_model(layer(), floats(2, 3), targets="c", rtol=0, atol=-1)


def test_command_line_needs_no_torch(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", floats(5, 3))
    lines = [
        "convert model.onnx --input-shapes x:[rows,3]",
        "run model.tcc x.npy -o results.npz",
        "verify model.tcc model.onnx",
        "verify model.onnx --input-shapes [2,3]",
        "bench model.onnx --input-shapes [2,3] --seconds 0",
        "ops hardswish",
    ]
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *lines], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for printed in ("model.tcc matches ONNX Runtime", "model.onnx matches", "speed of ONNX Runtime", "onnx.HardSwish"):
        assert printed in done.stdout
    with np.load(tmp_path / "results.npz") as results:
        assert_close((results["y"], results["z"]), reference(layer(), floats(5, 3)))


@pytest.mark.published
def test_published_minilm_matches_onnx_runtime_without_torch(tmp_path):
    from huggingface_hub import hf_hub_download

    (tmp_path / "model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    shapes = ",".join(f"{name}:[batch=1,length=32]" for name in ("input_ids", "attention_mask", "token_type_ids"))
    command = [sys.executable, "-c", WITHOUT_TORCH, f"convert model.onnx --input-shapes {shapes}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    module, generator = tcc.load(tmp_path / "model.tcc"), np.random.default_rng(0)
    for batch, length in [(1, 1), (3, 17), (2, 256)]:
        inputs = {
            "input_ids": generator.integers(30522, size=(batch, length)),
            "attention_mask": np.tri(batch, length, length // 2, dtype=np.int64),
            "token_type_ids": np.zeros((batch, length), np.int64),
        }
        assert assert_agrees(module, tmp_path / "model.onnx", inputs) == "ONNX Runtime"

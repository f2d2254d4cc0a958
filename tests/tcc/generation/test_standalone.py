"""A generator's standalone folder gives transformers' tokens with only make and a C compiler."""

import subprocess

import pytest
import torch

import tcc
from tcc.generation.standalone import save_standalone_generator

IDS = torch.tensor([[1, 7, 19, 7, 30]])
RULES = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "bad_words_ids": [[9], [2]], "min_new_tokens": 4}
RULES |= {"forced_bos_token_id": 6, "forced_eos_token_id": 8, "begin_suppress_tokens": [*range(20, 48)]}
RULES |= {"suppress_tokens": [3, 4], "eos_token_id": [2, 5, 11]}


def run(folder, *command):
    result = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def check(folder):
    # Unoptimised, which builds sooner.
    return run(folder, "make", "-s", "check", "MODEL_FLAGS=-ffp-contract=off -fwrapv -fPIC -pthread")


@pytest.mark.parametrize(
    ("name", "inputs", "config"),
    [
        ("t5", IDS, RULES),
        pytest.param("mamba", IDS, {}, marks=pytest.mark.slow),
        pytest.param("phi3", IDS, {"eos_token_id": 0}, marks=pytest.mark.slow),
        (
            "whisper",
            torch.randn(1, 8, 20, generator=torch.Generator().manual_seed(0)),
            {"suppress_tokens": range(30, 48)},
        ),
    ],
)
def test_each_kind_of_model_gives_transformers_tokens(pair, configured, name, inputs, config, tmp_path):
    model, generator = pair(name)
    config = {key: list(x) if isinstance(x, range) else x for key, x in config.items()}
    generator, expected = configured(generator, config), model.generate(inputs, **config)
    assert generator.generate(inputs).tolist() == expected.tolist()
    save_standalone_generator(generator, tmp_path, inputs, expected)
    status, said = check(tmp_path)
    assert (status, said.endswith("match the original model's\n")) == (0, True), said


def test_the_example_checks_samples_and_refuses(pair, tmp_path):
    model, generator = pair("llama")
    wrong = model.generate(IDS)
    wrong[0, -1] ^= 1
    save_standalone_generator(generator, tmp_path, IDS, wrong)
    status, said = check(tmp_path)
    assert (status, "WRONG" in said) == (2, True), said
    assert isinstance(tcc.load(tmp_path), tcc.Generator)

    def tokens(*words):
        return list(map(int, run(tmp_path, "./example", *words)[1].split()))

    long = torch.arange(600)[None] % 45 + 3
    assert tokens("-n", 9, *long[0].tolist()) == model.generate(long, max_new_tokens=9)[0, 600:].tolist()
    # Python's draws are tested against their distribution, and a seed means the same here.
    for seed, (t, k, p, m) in enumerate([(3, 0, 1, 0), (2, 5, 1, 0), (4, 0, 0.6, 0), (3, 20, 0.9, 0.2), (1, 0, 0, 0)]):
        options = {"temperature": t, "top_k": k, "top_p": p, "min_p": m, "seed": seed, "max_new_tokens": 30}
        expected = generator.generate([[1, 8]], do_sample=True, **options)[0, 2:].tolist()
        assert tokens("-n", 30, "-t", t, "-k", k, "-p", p, "-m", m, "-s", seed, 1, 8) == expected
    for words, message in [([48], "vocabulary"), (["-n", 700, 1], "lengths"), (["-p", 2], "range"), (["x"], "number")]:
        status, said = run(tmp_path, "./example", *words)
        assert (status, message in said) == (1, True), said


def test_an_option_that_c_lacks_is_refused(pair, configured, tmp_path):
    generator = configured(pair("llama")[1], {"sequence_bias": [[[3], 1.0]]})
    with pytest.raises(tcc.TccError, match="does not implement sequence_bias"):
        save_standalone_generator(generator, tmp_path, IDS, IDS.repeat(1, 2))

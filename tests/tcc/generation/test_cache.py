"""A generator reads no token twice if it can help it, and is right whatever the last call left."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from tcc.generation.steps import Steps

TEXT = torch.randint(3, 48, (3, 650), generator=torch.Generator().manual_seed(0))
ENDLESS = {"eos_token_id": None, "max_new_tokens": 4}


@pytest.fixture
def reads(monkeypatch):
    """The shape of the ids of each step, and "encode" for each run of the encoder."""
    seen, step, encode = [], Steps.step, Steps.encode
    monkeypatch.setattr(Steps, "step", lambda *args: step(*args) and not seen.append((len(args[-1].logits), args[1])))
    monkeypatch.setattr(Steps, "encode", lambda *args: seen.append("encode") or encode(*args))
    return seen


def checker(model, generator, reads):
    """Gives the tokens, and what was read for the first of them."""

    def check(ids, **options):
        reads.clear()
        options = ENDLESS | options
        assert_close(actual := generator.generate(ids, **options), model.generate(ids, **options))
        return actual, reads[: len(reads) - options["max_new_tokens"] + 1]

    generator.reset()
    return check


def test_a_conversation_reads_only_what_is_new(pair, reads):
    check = checker(*pair("llama"), reads)
    said, read = check(TEXT[:1, :10])
    assert read == [(1, 10)]
    longer = torch.hstack([said, TEXT[1:2, :5]])
    assert check(longer)[1] == [(1, 6)]
    assert check(longer)[1] == []
    assert check(longer[:, :7])[1] == [(1, 1)]
    said, read = check(torch.hstack([longer[:, :4], TEXT[2:, :4]]), num_beams=3)
    assert read == [(1, 4)]
    assert check(torch.hstack([said, TEXT[:1, :2]]))[1][0] <= (1, 6)
    assert check(torch.hstack([said[:, :6].repeat(3, 1), TEXT[:, 20:23]]))[1] == [(3, 3)]


def test_a_padded_batch_is_reused_in_any_order_but_not_under_another_mask(pair, reads):
    check = checker(*pair("llama"), reads)
    mask = (torch.arange(12) >= torch.tensor([[0], [5], [2]])).long()
    check(TEXT[:, :9], attention_mask=mask[:, :9])
    assert check(TEXT[[2, 0, 1], :12], attention_mask=mask[[2, 0, 1]])[1] == [(3, 3)]
    assert check(TEXT[[1, 1], :12], attention_mask=mask[[1, 1]])[1] == []
    assert check(TEXT[[1, 1], :12], attention_mask=mask[[1, 2]])[1] == [(2, 10)]


def test_a_recurrent_state_is_continued_but_never_cut_back(pair, reads):
    check = checker(*pair("mamba"), reads)

    def tokens_read(ids, **options):
        said, read = check(ids, **options)
        return said, sum(count for _, count in read)

    said, count = tokens_read(TEXT[:2, :5])
    assert count == 5
    said, count = tokens_read(torch.hstack([said, TEXT[:2, :2]]).flip(0))
    assert count == 3
    assert tokens_read(said[:, :11])[1] == 11
    assert tokens_read(said, num_beams=3)[1] == 1
    assert tokens_read(said[:, :6], num_beams=3)[1] == 6


def test_nothing_is_reused_for_another_source(pair, reads):
    check, start = checker(*pair("t5"), reads), {"decoder_input_ids": torch.tensor([[0, 5, 6]] * 2)}
    source = TEXT[:2, :8].clone()
    assert check(source, **start, num_beams=2)[1] == ["encode", (2, 3)]
    assert check(source, decoder_input_ids=torch.tensor([[0, 5, 7, 8]] * 2))[1] == [(2, 2)]
    source[1, 3] ^= 1
    assert check(source, **start)[1] == ["encode", (2, 3)]
    assert check(source, **start, attention_mask=(source != source[0, 0]).long())[1] == ["encode", (2, 3)]


def test_a_long_prompt_is_read_in_chunks_and_memory_grows_with_use(pair, reads):
    model, generator = pair("llama")
    check = checker(model, generator, reads)
    check(TEXT[:2, :3], num_beams=2)
    assert generator._cache._capacity == 128
    check(TEXT[:2, :40], max_new_tokens=100, num_beams=2)
    assert 140 <= generator._cache._capacity < 400
    assert check(TEXT[:2])[1] == [(2, 512), (2, 98)]


@pytest.mark.parametrize("beams", [1, 2])
def test_rows_that_have_ended_leave_the_batch(pair, reads, beams):
    options = {"eos_token_id": [*range(2, 48, 5)], "max_new_tokens": 30, "num_beams": beams}
    checker(*pair("llama"), reads)(TEXT[:, :5], **options)
    assert reads[-1] == (beams, 1)


@pytest.mark.parametrize("name", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("t5", "mamba"))])
def test_an_interrupt_at_any_line_of_the_cache_leaves_it_right(pair, name):
    model, generator = pair(name)
    first, second = TEXT[:2, :6], torch.hstack([TEXT[[1, 0], :4], TEXT[:2, 9:12]])
    calls = [(ids, ENDLESS | {"max_new_tokens": 3, "num_beams": beams}) for ids, beams in ((first, 1), (second, 2))]
    if name == "mamba":  # which reuses only all that it has read
        calls[1] = model.generate(first, **calls[0][1]).flip(0), calls[1][1]
    texts = [model.generate(ids, **options) for ids, options in calls]
    probes = [
        (text, {}) if name != "t5" else (ids, {"decoder_input_ids": text})
        for text, ids in zip(texts, (first, second), strict=True)
    ]
    records = ENDLESS | {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    expected = [model.generate(ids, **more, **records).logits[0] for ids, more in probes]

    def is_interrupted(lines):
        def trace(frame, event, argument):
            if event == "line" and not next(lines):
                raise KeyboardInterrupt
            return (
                trace
                if frame.f_code.co_filename.endswith("generation/cache.py") and frame.f_code.co_name[0] != "<"
                else None
            )

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            generator.generate(calls[1][0], **calls[1][1])
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    for line, which in ((line, which) for line in itertools.count() for which in (0, 1)):
        generator.reset()
        generator.generate(calls[0][0], **calls[0][1])
        if not is_interrupted(itertools.count(line, -1)):
            break
        actual = generator.generate(probes[which][0], **probes[which][1], **records).logits[0]
        assert (actual - expected[which]).abs().max() < 1e-3, line
    assert line > 100


def test_threads_take_turns_and_a_streamer_may_call_again(pair):
    model, generator = pair("llama")
    prompts = [TEXT[row : row + 1, :length] for row in range(3) for length in (4, 9)]
    expected = [model.generate(ids) for ids in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(generator.generate, prompts * 3)), expected * 3)

    class Meddler:
        def put(self, ids=None):
            assert_close(generator.generate(prompts[2]), expected[2])

        end = put

    assert_close(generator.generate(prompts[0], streamer=Meddler()), expected[0])

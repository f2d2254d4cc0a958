"""`--input-shapes` takes the ways that people write shapes, and refuses the rest with the format."""

import contextlib

import pytest
from hypothesis import given, strategies

from tcc import TccError
from tcc.input_shapes import InputShape, example_shapes, make_arrays, match_names, parse_input_shapes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x:[1,3,224,224] mask:[1,128]:int64", [("x", (1, 3, 224, 224), None), ("mask", (1, 128), "int64")]),
        (" x : [ 1, 3 ] : float16 ,  y:(2,) ", [("x", (1, 3), "float16"), ("y", (2,), None)]),
        ("[1,3] (4, 5):long", [(None, (1, 3), None), (None, (4, 5), "int64")]),
        ("input.1=[1 3];n:[]:torch.bool", [("input.1", (1, 3), None), ("n", (), "bool")]),
        ("ids:[batch, max_len = 9]:int64", [("ids", ("batch", "max_len"), "int64", {"max_len": 9})]),
        ("1,3,8,8", [(None, (1, 3, 8, 8), None)]),
        ("x:1x3x8 y:0", [("x", (1, 3, 8), None), ("y", (0,), None)]),
    ],
)
def test_ordinary_spellings_parse(text, expected):
    assert parse_input_shapes(text) == [InputShape(*entry) for entry in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read"),
        ("x", "cannot read"),
        ("x:[1,3", "cannot read"),
        ("x:[1,3)", "cannot read"),
        ("x:[[1],[2]]", "cannot read"),
        ("x:[1,,3]", "whole numbers"),
        ("x:[-1,3]", "whole numbers"),
        ("x:[n=]", "whole numbers"),
        (f"x:[{'9' * 5000}]", "whole numbers"),
        ("x:[1.5]", "whole numbers"),
        ("x:[1]:float33", "not a dtype"),
        ("x:[1] x:[2]", "named twice"),
    ],
)
def test_malformed_values_are_refused(text, message):
    with pytest.raises(TccError, match=message):
        parse_input_shapes(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mask:[2] x:[1]", [("x", (1,)), ("mask", (2,))]),
        ("[1] [2]", [("x", (1,)), ("mask", (2,))]),
        ("[2] x:[1]", [("x", (1,)), ("mask", (2,))]),
        ("input0:[1]", [("x", (1,))]),
    ],
)
def test_entries_find_their_inputs(text, expected):
    matched = match_names(parse_input_shapes(text), ["x", "mask"])
    assert [(name, entry.shape) for name, entry in matched.items()] == expected


@pytest.mark.parametrize(("text", "message"), [("x:[1] msk:[2]", "no input named 'msk'"), ("[1] [2] [3]", "3 shapes")])
def test_entries_without_an_input_are_refused(text, message):
    with pytest.raises(TccError, match=message):
        match_names(parse_input_shapes(text), ["x", "mask"])


def test_a_dynamic_size_takes_its_given_value_or_else_a_known_one():
    entries = parse_input_shapes("a:[batch,n=5] b:[batch,n,other]")
    assert example_shapes(entries, [(7, 9), ()]) == [(7, 5), (7, 5, 32)]


@given(strategies.text("x1 09,:=[]()-n.;²é\n", max_size=20))
def test_any_text_parses_or_is_refused(text):
    with contextlib.suppress(TccError):
        assert all(isinstance(n, str) or n >= 0 for entry in parse_input_shapes(text) for n in entry.shape)


def test_made_up_integers_are_valid_indices():
    indices, number = make_arrays([((50,), "int64"), ((), "bfloat16")])
    assert (set(indices.tolist()), number.shape, number.dtype.name) == ({0, 1}, (), "bfloat16")

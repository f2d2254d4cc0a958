"""Missing operators are listed together, and the error survives a trip between processes."""

import pickle

import tcc


def test_all_missing_operators_are_listed_with_their_places():
    error = tcc.UnsupportedOpError({"aten.fft": ["a", "a", "b", "c", "d"], "aten.eig": []})
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, tcc.TccError)
    assert copy.missing == error.missing
    assert str(copy).splitlines()[1:3] == ["  aten.eig", "  aten.fft, at a; b; c and 1 more"]

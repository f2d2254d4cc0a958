"""The graph IR: types, operators, passes, a text form, a verifier and a reference interpreter."""

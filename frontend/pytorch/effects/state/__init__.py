"""Turns what calls leave in Python objects into the state of a module."""

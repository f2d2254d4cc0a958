"""Generates tokens with a compiled model. All but compiling needs only numpy."""

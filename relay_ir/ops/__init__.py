"""Operators, by family. Each is one definition, from which the interpreter and every target derive."""

"""Captures the models of the transformers library that generate tokens. Nothing else in tcc knows that library."""

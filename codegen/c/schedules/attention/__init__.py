"""Attention: whole panels of queries on the register tile, and a few queries, as in decoding, by parts of the keys."""

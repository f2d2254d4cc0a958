"""Races generators against llama.cpp, and Whisper against transformers."""

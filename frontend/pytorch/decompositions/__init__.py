"""Operators written as other torch calls."""

"""What a model file is not trusted with."""

OUTSIDE_OPERATORS = ("save", "from_file", "load_tensor")
"""torch's operators that reach the file system."""


class NeedsTrust(Exception):
    """A file cannot be opened without running something that it names. The text says what it holds."""

"""Where each stored value lives, and how a kernel reaches it."""

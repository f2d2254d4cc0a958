"""What model files hold, read as data: nothing in here lets a file run code."""

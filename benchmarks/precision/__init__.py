"""What lower precision costs in accuracy, and gains in speed."""

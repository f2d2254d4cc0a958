"""What a call does to Python objects, and what Python code can notice of being traced."""

"""All that tcc knows of the transformers library: how to load its models, and how to capture those that generate."""

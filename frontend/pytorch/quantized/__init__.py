"""Models that torch.ao has quantised. Their tensors of codes and their packed weights become plain integers."""

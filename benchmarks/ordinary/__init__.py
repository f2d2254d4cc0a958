"""Published models, compiled as people wrote them."""

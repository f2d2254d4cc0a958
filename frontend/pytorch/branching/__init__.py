"""Plain Python that branches or loops on what is not known until the model runs."""

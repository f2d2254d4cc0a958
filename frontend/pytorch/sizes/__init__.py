"""Dynamic sizes: how they are declared, how torch spells them, and what is assumed of them."""

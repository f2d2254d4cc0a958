"""The engines that tcc races. Each lists the `variants` that are worth trying on a case, and can `load` any of them."""

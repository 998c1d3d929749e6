"""Problems, kernels, plans, and the registries that hold kernels."""

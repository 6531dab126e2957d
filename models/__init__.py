"""Model families, and the layers, kernels and checkpoint loading that they share."""

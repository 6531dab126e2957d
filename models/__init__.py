"""Checkpoint files, layers, kernels, towers and decoders: one file a family."""

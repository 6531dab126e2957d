"""Tensor parallelism on Ray: placement, the worker group and its executor."""

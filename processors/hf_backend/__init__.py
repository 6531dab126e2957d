"""Processors around transformers' `AutoProcessor`, for its whole model or its tower alone."""

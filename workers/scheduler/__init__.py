"""Continuous batching: KV block allocation, prefix caching and the encoder cache."""

"""Loads models that have no native family through transformers."""

"""Inputs on which a kernel must match its reference, for the self-check and the tests."""

"""Finds the input rows that an output folder lacks."""

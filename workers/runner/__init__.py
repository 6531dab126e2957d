"""Runs a scheduled step on one device."""

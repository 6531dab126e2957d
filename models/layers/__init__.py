"""Attention, rope, MLPs, experts, the vision tower and the decoder."""

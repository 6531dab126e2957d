"""Quantized weights: the `quantization` option, and the formats of quantized checkpoints."""

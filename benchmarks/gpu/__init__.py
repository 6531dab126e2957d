"""The CUDA path on real hardware. Start with `python -m benchmarks.gpu`."""

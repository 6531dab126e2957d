"""The Triton kernels, each beside the function that launches it.

They share three rules. Offsets into tensors are 64-bit. Sums are float32. A launch depends on
shapes alone, never on values, so it does not synchronize and a CUDA graph can capture it.
"""

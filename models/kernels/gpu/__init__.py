"""The Triton kernels, each beside the function that launches it.

They share three rules. Offsets into tensors are 64-bit. Sums are float32. A launch depends on
shapes alone, never on a tensor's values, so that nothing waits and a CUDA graph can hold it.
"""

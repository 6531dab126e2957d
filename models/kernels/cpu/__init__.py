"""The C++ kernels and their Python bindings."""

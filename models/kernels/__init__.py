"""The operations that models are built from: torch reference, C++ for CPUs, Triton for GPUs."""

"""Engine options, sampling parameters and output types."""

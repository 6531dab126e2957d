"""Video files, read with PyAV, and lists of frames."""

"""One file for each family's tiling and prompt format, and the registry."""

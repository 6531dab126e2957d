"""One file for each native model family, and the registry."""

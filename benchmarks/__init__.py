"""Speed, as a ratio to peers in one run. Start with `python -m benchmarks`."""

"""What the benchmark commands share. None of these modules is a command."""

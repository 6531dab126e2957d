"""A job's output folder: its parts, its record, and who may write to it."""

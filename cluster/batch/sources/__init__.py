"""A job's input: the files that it names, and a reader for each format."""

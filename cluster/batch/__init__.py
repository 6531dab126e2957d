"""`foveate batch`: from files and tables to a Parquet folder in which each input has one row."""

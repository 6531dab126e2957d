"""The kinds of table that a batch job reads. One file a format."""

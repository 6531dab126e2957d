"""Turns an output folder into a table file, Markdown files or an HTML report."""

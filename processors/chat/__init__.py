"""Chat templates: loading and rendering them, their markers and their tool formats."""

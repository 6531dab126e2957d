"""The layer for serving and deployment, above `cluster`."""

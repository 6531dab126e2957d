"""The OpenAI-compatible server on Ray Serve, and its Docker and Kubernetes files."""

"""Memory estimates, the KV cache plan and device discovery."""

"""Hub downloads, checkpoint configs, weights and remote code."""

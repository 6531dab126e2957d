"""The engine: input processing, the step loop and output processing."""

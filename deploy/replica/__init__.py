"""The Serve replica that holds an engine, and its messages to the gateway."""

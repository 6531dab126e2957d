"""The Serve replica that holds an engine and streams its output."""

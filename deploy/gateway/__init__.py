"""The HTTP front end: routes, auth, admission and routing to replicas."""

"""The HTTP front end: routes, authentication, admission control and routing to replicas."""

"""Collects the replicas' statistics and exposes them to Prometheus."""

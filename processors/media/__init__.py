"""Fetches, opens, resizes and caches images, documents and videos."""

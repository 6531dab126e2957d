"""Image fetching, decoding, colour conversion and resizing."""

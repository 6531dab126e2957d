"""Turns messages and images into token ids, image tiles and a layout."""

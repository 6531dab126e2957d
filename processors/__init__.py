"""Turns messages, images and videos into token ids, encoder items and a layout."""

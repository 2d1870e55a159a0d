"""Decoding, inspecting and caching image files."""

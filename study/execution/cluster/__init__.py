"""Follows a Ray cluster whose nodes join, leave and fail while a study runs."""

"""Collecting and importing the source files of a custom method."""

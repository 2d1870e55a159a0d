"""Benchmarks of scores: what the methods learn, and how well searches select."""

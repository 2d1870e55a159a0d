"""Sampling, loading and augmenting the batch of each step."""

"""Preparation for training: populating the cache, and estimating the resources of a run."""

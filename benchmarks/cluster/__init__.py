"""Benchmarks of the driver and of clusters, with and without failures."""

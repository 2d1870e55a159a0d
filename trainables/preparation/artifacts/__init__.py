"""Artifacts: the input files of runs, and their transfer from the driver to the cache of a node."""

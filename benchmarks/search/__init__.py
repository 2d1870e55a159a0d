"""Comparing search algorithms by replaying stored learning curves."""

"""Expanding a validated study file into cells, tasks and run specifications."""

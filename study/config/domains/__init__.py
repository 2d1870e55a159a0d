"""Names of the domains in a study file, and the expansion of `pair`."""

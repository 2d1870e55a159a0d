"""The study file: its schema, and how it is loaded, merged and validated."""

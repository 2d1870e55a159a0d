"""File formats and the cache. No module here imports torch."""

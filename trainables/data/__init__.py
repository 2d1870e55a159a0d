"""Loading domains, matching and splitting their classes, and caching decoded images. No training step calls this."""

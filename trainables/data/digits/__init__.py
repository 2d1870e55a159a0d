"""The built-in digit domains, which are arrays and not image files."""

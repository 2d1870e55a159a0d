"""Scores learning curves while a study runs, and writes them as TensorBoard event files."""

"""Scoring stored predictions, with or without target labels, and ranking configurations."""

"""Prediction with a trained method, and the model file format."""

"""`study export`: the best configurations, as study files, predictions and models."""

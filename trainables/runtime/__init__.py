"""The state of a training process: its device, cores and random number generators."""

"""Running jobs: the worker that interleaves runs on one device, and the training loop of each run."""

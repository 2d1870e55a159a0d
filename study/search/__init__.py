"""Hyperparameter search: Optuna's sampler, the pruning rule, and which cells share a search."""

"""The built-in range of each hyperparameter as an Optuna distribution, and functions that sample from a range."""

"""The predictions that a run makes before its last step, from which the driver computes its learning curve."""

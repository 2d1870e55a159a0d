"""Static analysis of Python source, for run hashes and for the code in a model file."""

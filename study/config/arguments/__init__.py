"""Converts the Python API's arguments to the forms that the command takes."""

"""The implementation of each command, and its terminal output."""

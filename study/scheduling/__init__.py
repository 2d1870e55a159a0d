"""Deciding which job runs next. No module here imports Ray."""

"""The files of a study directory's `store/`. No module here imports torch."""

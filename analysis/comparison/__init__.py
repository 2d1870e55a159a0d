"""The comparison of a study's methods with each other, over all tasks."""

"""The figures of a search: its progress, its trials against each setting, and the settings' importance."""

"""The numerical procedures that methods call."""

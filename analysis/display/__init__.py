"""The report options that tables and figures share: display names, the width and the matplotlib style."""

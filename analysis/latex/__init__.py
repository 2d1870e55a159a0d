"""The LaTeX files of a report: tables that fit its width, and a float for each figure."""

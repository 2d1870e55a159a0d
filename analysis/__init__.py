"""Scores, tables, figures and the HTML report, computed from data frames and arrays. It reads no study directory."""

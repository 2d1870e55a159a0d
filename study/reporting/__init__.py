"""Reading a study directory, and writing its CSV files, report and exports."""

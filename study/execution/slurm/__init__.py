"""`study slurm`: the options of a job, its memory request and its batch script."""

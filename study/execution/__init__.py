"""Running jobs: starting or joining Ray, placing workers with Ray Tune, and SLURM scripts."""

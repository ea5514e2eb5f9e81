"""What Slurm and the launchers say of a job and of our place in it."""

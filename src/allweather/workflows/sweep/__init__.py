"""`sweep`: a file of stages becomes checked jobs, which run here or on Slurm."""

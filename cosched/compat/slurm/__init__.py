"""Slurm's commands. Their output follows Slurm 22.05."""

"""Microsoft HPC Pack."""

"""Parameter sweeps and their sources: arrays, grids, globs and tables."""

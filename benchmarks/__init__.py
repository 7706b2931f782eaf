"""Benchmarks that compare farm, with default settings, to other schedulers. Run them with scripts/bench."""

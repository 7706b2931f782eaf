"""The runner process, which claims tasks, starts their commands and commits their outcomes."""

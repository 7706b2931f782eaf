"""Translate other schedulers' commands and job files to and from farm's model. See docs/migrating.md."""

"""The version of the store's layout. This module imports nothing, so the supervisor can use it."""

FORMAT = 2
"""A new key or optional field keeps the format. Any other change needs a new one, and a migration."""

"""Python calls, which run in a reusable interpreter."""

"""Command templates, the shell quoting that prevents values from being executed, and path analysis."""

"""Autoscaling: the leading server starts and releases the nodes of each pool through a provider."""

"""Soak tests, which take too long for the test suite. Each public module is one case.

A case defines a docstring, whose first line is its title, a default repetition count `RUNS`, and
`run(cluster: Cluster, runs: int, random: Random) -> None`, which makes assertions. `cluster` has no nodes.
"""

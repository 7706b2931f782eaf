"""One module per benchmark, found by its name.

A case has a docstring, whose first line is its title, and a function `run_case(bench: Bench) -> None`.
"""

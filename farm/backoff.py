"""Exponential backoff for retry and polling loops."""

from collections.abc import Iterator


def generate_delays(initial: float, maximum: float, factor: float = 2) -> Iterator[float]:
    """Yield delays in seconds without end: `initial`, then each multiplied by `factor`, capped at `maximum`.

    A loop takes one with `next` before each retry, and resets the backoff by creating a new iterator.
    """
    delay = min(initial, maximum)
    while True:
        yield delay
        delay = min(delay * factor, maximum)

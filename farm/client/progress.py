"""A progress line with the rate and the remaining time, for a terminal or a notebook."""

import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Self, TextIO

from farm.display.text import format_seconds, format_state_counts, is_terminal
from farm.model.records import Progress

_ERASE = "\r\x1b[K"


def format_progress_bar(done: int, total: int, width: int = 20) -> str:
    filled = width * done // total if total else width
    return f"[{'#' * filled}{'.' * (width - filled)}]"


class RateEstimator:
    """Estimates the rate from the last 30 seconds, or from the last 8 samples if tasks are long."""

    _SECONDS = 30
    _SAMPLES = 8

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def estimate(self, done: int, total: int) -> tuple[str, str]:
        """Record a sample, and return the formatted rate and remaining time, or empty strings."""
        now, samples = time.monotonic(), self._samples
        if samples and done < samples[-1][1]:
            samples.clear()  # A retry has reopened tasks.
        if not samples or done > samples[-1][1]:
            samples.append((now, done))
        while len(samples) > self._SAMPLES and now - samples[0][0] > self._SECONDS:
            samples.popleft()
        since, before = samples[0]
        if done in (before, total):
            return "", ""
        rate = (done - before) / (now - since)
        remaining = format_seconds(max((total - done) / rate, 1))
        scale, unit = (1, "s") if rate >= 1 else (60, "min") if rate >= 1 / 60 else (3600, "h")
        return f"{rate * scale:,.{0 if rate * scale >= 10 else 1}f}/{unit}", remaining


class ProgressLine:
    """Draws progress on the last line of stderr, if that is a terminal or a notebook cell."""

    def __init__(self, title: str = "") -> None:
        self._notebook = type(sys.stderr).__module__.startswith("ipykernel.")
        self.visible = self._notebook or is_terminal(sys.stderr)
        self._width = 0
        self._title = title
        self._rate_estimator = RateEstimator()
        self._lock = threading.Lock()
        self._terminals = [stream for stream in (sys.stdout, sys.stderr) if stream.isatty()]
        self._drawn = False
        self._has_partial_line = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._erase_line()
            self.visible = False

    def draw(self, progress: Progress) -> None:
        # After a hang-up, reading the terminal's size and writing to it both raise OSError.
        with self._lock, suppress(OSError):
            if not self.visible or self._has_partial_line:
                return
            done, total = progress.done, progress.total
            rate, remaining = self._rate_estimator.estimate(done, total)
            other_counts = {state: n for state, n in progress.counts.items() if state != "succeeded"}
            parts = [
                self._title,
                format_progress_bar(done, total),
                f"{done:,}/{total:,}",
                rate,
                remaining and f"{remaining} left",
            ]
            text = "  ".join(filter(None, [*parts, format_state_counts(other_counts)]))
            if self._notebook:
                # A notebook cell supports a carriage return but no erase sequence.
                text, self._width = text.ljust(self._width), len(text)
            else:
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                text = f"{text[: columns - 1]}\x1b[K"
            self._drawn = True
            print(f"\r{text}", end="", file=sys.stderr, flush=True)

    def write_above(self, stream: TextIO, data: bytes) -> None:
        """Write a task's output. The progress line is hidden until that output ends with a newline."""
        with self._lock:
            if data and stream in self._terminals:
                self._erase_line()
                self._has_partial_line = not data.endswith(b"\n")
            stream.buffer.write(data)
            stream.buffer.flush()

    def _erase_line(self) -> None:
        if self._drawn:
            self._drawn = False
            with suppress(OSError):
                print("\n" if self._notebook else _ERASE, end="", file=sys.stderr, flush=True)

"""`farm logs --tail`."""

import io
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from farm.errors import MissingOutputError
from farm.model.records import Output
lazy from farm import Selection

type _AttemptKey = tuple[int, str, int, int | None]


def _get_attempt_key(output: Output) -> _AttemptKey:
    return output.task.job, output.task.step, output.task.ordinal, output.task.attempt


def _keep_last_lines(
    outputs: Iterable[Output], line_count: int, byte_counts: Counter[_AttemptKey]
) -> Iterator[Output]:
    """Yield the last `line_count` lines of each task, and add the size of its output to `byte_counts`."""
    lines: deque[bytearray] = deque(maxlen=line_count)
    previous, error = None, None
    try:
        for output in outputs:
            if previous and _get_attempt_key(previous) != _get_attempt_key(output):
                yield replace(previous, data=b"".join(lines))
                lines.clear()
            previous = output
            byte_counts[_get_attempt_key(output)] += len(output.data)
            for line in io.BytesIO(output.data):
                if lines and not lines[-1].endswith(b"\n"):
                    lines[-1] += line
                else:
                    lines.append(bytearray(line))
    except MissingOutputError as missing:
        error = missing
    if previous:
        yield replace(previous, data=b"".join(lines))
    if error:
        raise error


def read_tail(
    selection: Selection, stream: str, attempt: int | None, line_count: int, *, follow: bool
) -> Iterator[Output]:
    """Yield the last `line_count` lines of each task and, with `follow`, all that is written afterwards."""
    byte_counts: Counter[_AttemptKey] = Counter()
    tails = _keep_last_lines(selection.output((stream,), attempt), line_count, byte_counts)
    if not follow:
        yield from tails
        return
    # The second read reports the output that is still missing at its end.
    with suppress(MissingOutputError):
        yield from tails
    for output in selection.output((stream,), attempt, follow=True):
        skipped_size = min(byte_counts[key := _get_attempt_key(output)], len(output.data))
        if skipped_size:
            byte_counts[key] -= skipped_size
        if data := output.data[skipped_size:]:
            yield replace(output, data=data)

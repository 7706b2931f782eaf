"""The task state machine, from which the store's Lua scripts, its readers and the tests are derived.

The store keeps a one-letter code for each task. The state that users see depends on the code and on the view
of the task's step, so holding or cancelling a whole step changes one field and rewrites no task.
"""

from collections.abc import Mapping
lazy from signal import Signals

FINAL_STATES = frozenset({"succeeded", "failed", "cancelled", "skipped"})
TASK_STATES = (
    "held",
    "waiting",
    "queued",
    "running",
    "unknown",
    "succeeded",
    "failed",
    "cancelled",
    "skipped",
)
JOB_STATES = (*TASK_STATES, "cancelling", "finishing")
REASONS = ("exit", "signal", "timeout", "memory", "launch", "missing_output", "lost")

# An uppercase code is the lowercase code with a hold on the individual task.
CODES = {
    "w": "waiting",
    "W": "held",
    "q": "queued",
    "Q": "held",
    "b": "queued",  # claimed in a batch, and not yet started
    "B": "queued",
    "y": "queued",  # claimed in a batch, with a cancel pending
    "r": "running",
    "R": "running",
    "x": "running",  # cancel pending until its processes have exited
    "s": "succeeded",
    "f": "failed",
    "c": "cancelled",
    "k": "skipped",
    "K": "skipped",
    "j": "skipped",  # skipped and then cancelled, so a retry upstream does not requeue it
}
PENDING_CODES = "wWqQ"
CLAIMED_CODES = "bByrRx"


def _map_codes(sources: str, target: str) -> dict[str, str]:
    return dict.fromkeys(sources, target)


VIEWS: dict[str, dict[str, str]] = {
    "open": CODES,
    "waiting": CODES | _map_codes("q", "waiting"),
    "held": CODES | _map_codes(PENDING_CODES, "held"),
    "skipped": CODES | _map_codes(PENDING_CODES, "skipped"),
    "cancelled": CODES | _map_codes(PENDING_CODES, "cancelled"),
}
"""The user-visible state of each code, for each view of a step."""

_CANCEL_CLAIMED_OR_SKIPPED = _map_codes("rR", "x") | _map_codes("bB", "y") | _map_codes("kK", "j")

TRANSITIONS: dict[str, dict[str, str]] = {
    "claim": {"q": "r"},
    "batch": {"q": "b"},
    "promote": {"b": "r", "B": "R", "y": "x"},
    "succeed": _map_codes(CLAIMED_CODES, "s"),
    "fail": _map_codes(CLAIMED_CODES, "f"),
    "stop": _map_codes(CLAIMED_CODES, "c"),
    "requeue": _map_codes("rb", "q") | _map_codes("RB", "Q") | _map_codes("xy", "c"),
    "rest": _map_codes("rb", "w") | _map_codes("RB", "W"),
    "reclaim": {"q": "r", "Q": "R", "f": "r"},
    "hold": {code: code.upper() for code in "wqbrk"},
    "release": {code.upper(): code for code in "wqbrk"},
    "cancel": _map_codes(PENDING_CODES, "c") | _CANCEL_CLAIMED_OR_SKIPPED,
    "seal": _map_codes(PENDING_CODES, "j") | _CANCEL_CLAIMED_OR_SKIPPED,
    "retry": _map_codes("fs", "q"),
    "unblock": _map_codes("wk", "q") | _map_codes("WK", "Q"),
    "block": _map_codes("qk", "w") | _map_codes("QK", "W"),
    "skip": _map_codes("wq", "k") | _map_codes("WQ", "K"),
    "reuse": _map_codes(PENDING_CODES + "kK", "s"),
}
"""All transitions, each as a map from old code to new code. Unlisted codes are unchanged."""


def count_final(counts: Mapping[str, int]) -> int:
    """Return the number of tasks in a final state, given `counts` by state."""
    return sum(counts.get(state, 0) for state in FINAL_STATES)


def format_signal(number: int) -> str:
    """Return the name of signal `number` without the SIG prefix, or the number if it has no name."""
    try:
        return Signals(number).name.removeprefix("SIG")
    except ValueError:
        return str(number)


def format_reason(reason: str | None, exit_code: int | None, signal_number: int | None) -> str:
    """Return a failure's `reason` with its exit code or signal: `exit 3`, `signal KILL`, `timeout`."""
    if reason == "exit" and exit_code is not None:
        return f"exit {exit_code}"
    if reason == "signal" and signal_number is not None:
        return f"signal {format_signal(signal_number)}"
    return reason or ""

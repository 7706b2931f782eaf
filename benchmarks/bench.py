"""The harness of a case: input sizes, a temporary directory, repeated trials and reporting."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

TRUE_PROGRAM = "/bin/true"


class IncompleteWorkError(Exception):
    """The measured work did not complete, so the measurement is invalid."""


def require(condition: object, expectation: str) -> None:
    """Raise IncompleteWorkError with `expectation` unless `condition` is true."""
    if not condition:
        raise IncompleteWorkError(f"expected that {expectation}")


class Stopwatch:
    """Measures the duration of a `with` block in `seconds`."""

    seconds: float

    def __enter__(self) -> Stopwatch:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start


@dataclass
class Bench:
    """One run of one case."""

    directory: Path
    quick: bool
    missed_targets: list[str] = field(default_factory=list)

    def choose_size(self, full: int, quick: int) -> int:
        """Return `quick` under --quick, and `full` otherwise."""
        return quick if self.quick else full

    def measure_medians(
        self, trials: Mapping[str, Callable[[], float]], unit: str, rounds: int
    ) -> dict[str, float]:
        """Report and return each trial's median. Trials alternate, so load changes affect them equally."""
        samples: dict[str, list[float]] = {label: [] for label in trials}
        for _ in range(self.choose_size(rounds, min(rounds, 2))):
            for label, trial in trials.items():
                samples[label].append(trial())
        for label, values in samples.items():
            spread = (
                f"median of {len(values)}, {_format_number(min(values))} to {_format_number(max(values))}"
            )
            self.report_value(label, statistics.median(values), unit, spread if len(values) > 1 else "")
        return {label: statistics.median(values) for label, values in samples.items()}

    def report_value(self, label: str, value: float, unit: str, note: str = "") -> None:
        """Report a measurement."""
        print(f"  {label:46}{_format_number(value):>10} {unit:11}{note}".rstrip(), flush=True)

    def check_at_least(self, label: str, value: float, target: float, unit: str = "x") -> None:
        """Report a measurement that should reach `target`."""
        self._check_target(label, value, unit, f"at least {target:,g}", value >= target)

    def check_at_most(self, label: str, value: float, target: float, unit: str = "x") -> None:
        """Report a measurement that should stay within `target`."""
        self._check_target(label, value, unit, f"at most {target:,g}", value <= target)

    def _check_target(self, label: str, value: float, unit: str, target: str, is_met: bool) -> None:
        suffix = "" if self.quick else ": met" if is_met else ": MISSED"
        self.report_value(label, value, unit, f"target {target}{suffix}")
        if not is_met:
            self.missed_targets.append(label)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

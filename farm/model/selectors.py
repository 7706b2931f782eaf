"""Parse selectors of jobs, steps and tasks, such as `12`, `12-15`, `12:align.1-9:2`, `last`, `sweep-*`."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from farm.errors import InputError
from farm.model import limits
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.parameters import normalize_parameter_name
from farm.model.values import parse_pairs, parse_text, prefix_errors, quote_value, to_list

MAIN_STEP = "main"
"""The name of the only step of a job that does not name its steps."""
_SELECTOR = re.compile(r"(.+?)(?::(\w[\w.-]*?))?(?:\.([0-9][0-9,:-]*))?", re.ASCII | re.DOTALL)
_IDS = re.compile(r"([0-9]{1,15})(?:-([0-9]{1,15}))?")
_ID_LIST = re.compile(rf"(?:{_IDS.pattern},)+(?:{_IDS.pattern})?")
_SYNTAX_HINT = "write it like 12, 12.5, 12.1-9:2, 12:align, last, a job's name or a pattern"


@dataclass(frozen=True, slots=True)
class Selector:
    """A parsed selector. Exactly one of `job`, `jobs`, `name` and `last` is set.

    `step` and `indices` optionally restrict it to part of each job.
    """

    job: int | None = None
    name: str | None = None
    pattern: bool = False
    last: bool = False
    step: str | None = None
    indices: IndexSet | None = None
    jobs: range | None = None
    text: str = ""
    """The original text. A job name may contain `:` or `.`, so a lookup tries this as a name first."""

    def matches_name(self, job_name: str) -> bool:
        """Return True if `name` equals `job_name` or is a pattern that matches it."""
        if self.name is None:
            return False
        return job_name == self.name or (self.pattern and fnmatchcase(job_name, self.name))

    @property
    def listed_selectors(self) -> list[Selector]:
        """A selector for each id and range if `name` is a list such as `1,2,5-7`."""
        if self.name is None or not _ID_LIST.fullmatch(self.name):
            return []
        return [parse_selector(part) for part in self.name.split(",") if part]

    def __str__(self) -> str:
        return self.text


def parse_selector(value: object) -> Selector:
    """Parse selector text, a job id, or an object with an `id` attribute."""
    if isinstance(value, Selector):
        return value
    text = parse_text(getattr(value, "id", value)).strip()
    match = _SELECTOR.fullmatch(text) if len(text.partition(",")[0]) <= 3 * limits.NAME_LENGTH else None
    if match is None or isinstance(value, bool | float):
        raise InputError(f"{quote_value(value)} is not a selector; {_SYNTAX_HINT}")
    job_text, step, index_text = match.groups()
    ids = _IDS.fullmatch(job_text)
    try:
        with prefix_errors(f"selector {quote_value(text)}"):
            indices = IndexSet.parse(index_text) if index_text else None
    except InputError:
        if ids or job_text == "last":
            raise
        job_text, step, indices = text, None, None
    if job_text == "last":
        return Selector(last=True, step=step, indices=indices, text=text)
    if ids is None:
        return Selector(
            name=job_text, pattern=any(c in job_text for c in "*?["), step=step, indices=indices, text=text
        )
    if ids[2] is None:
        return Selector(job=int(job_text), step=step, indices=indices, text=text)
    return Selector(jobs=range(int(ids[1]), int(ids[2]) + 1), step=step, indices=indices, text=text)


def parse_id_selector(value: object) -> Selector:
    """Parse a selector that starts with a job id, for a caller with no user whose jobs a name could match."""
    selector = parse_selector(value)
    if selector.job is None:
        raise InputError(f"{selector.text!r} is not the id of a job or a task, such as 12 or 12.5")
    return selector


def format_step_selector(job: int, step: str, steps: int) -> str:
    """Return the selector of `step` in a job whose step count is `steps`."""
    return str(job) if steps == 1 and step == MAIN_STEP else f"{job}:{step}"


def selects_by_name(name: str) -> bool:
    """Return True if `name` parses as a job name, and not as ids or `last`."""
    if not (name[:1].isdigit() or name.startswith("last")):
        return True
    try:
        return parse_selector(name).name is not None
    except InputError:
        return False


def parse_where(value: object) -> dict[str, list[str]]:
    """Return the accepted values of each parameter, from `NAME=VALUE` strings or a mapping."""
    with prefix_errors("--where"):
        return parse_conditions(() if value is None else value)


def parse_conditions(value: object) -> dict[str, list[str]]:
    """Parse as `parse_where` does, for a caller that adds the option's name to errors."""
    where: dict[str, list[str]] = {}
    for name, values in parse_pairs(value, "lr=0.1"):
        where.setdefault(normalize_parameter_name(name) or name, []).extend(map(parse_text, to_list(values)))
    return where

"""The client, the selector argument and the filter options that commands share."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Annotated, NamedTuple
lazy import shlex

import typer

from farm.cli.declaration import declare_option_group
from farm.display.text import escape_control_characters
from farm.errors import FarmError, InputError
lazy from farm import Client, Selection
lazy from farm.model.selectors import selects_by_name
lazy from farm.model.states import TASK_STATES
lazy from farm.protocol.selection import ListJobNames

_MAX_COMPLETED_STEPS = 200


def connect() -> Client:
    """Return a client of the user's farm. Its import is lazy, so that `--help` does not pay for it."""
    return Client()


def _complete_job() -> list[tuple[str, str]]:
    candidates = {"last": "my newest job"}
    with suppress(FarmError):
        for job_id, name in connect().transport.send(ListJobNames()).items():
            candidates[str(job_id)] = escape_control_characters(name)
            # Not every shell quotes a completion, so a name with a shell metacharacter is not offered.
            if selects_by_name(name) and shlex.quote(name) == name:
                candidates[name] = f"job {job_id}"
    return list(candidates.items())


def _complete_parameter(ctx: typer.Context) -> list[str]:
    """Return `NAME=` for each parameter of the jobs on the command line, or else of the newest job."""
    # Click leaves the positional arguments in `ctx.args` while the value of an option is missing.
    selectors = ctx.params.get("selectors") or ctx.args or ["last"]
    try:
        steps = islice(connect().select(*selectors).read_step_details(), _MAX_COMPLETED_STEPS)
        return sorted(
            {f"{name}=" for step in steps for name in step.detail.sweep.names if name.isidentifier()}
        )
    except FarmError:
        return []


def _complete_state() -> list[str]:
    return list(TASK_STATES)


Selectors = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SELECTOR]...",
        help="Jobs or tasks: 12, 12-15, 12.5, 12.1-9:2, 12:align, 12:align.5, last, a name or a pattern.",
        show_default=False,
        autocompletion=_complete_job,
    ),
]


class FilterOptions(NamedTuple):
    """The options that widen or narrow a selector."""

    user: str | None = None
    where: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    reason: tuple[str, ...] = ()
    ran_on: tuple[str, ...] = ()
    cause: tuple[str, ...] = ()

    def select(self, selectors: Iterable[str] | None, client: Client | None = None) -> Selection:
        """Return the selection for `selectors`, or all the user's jobs if there are none."""
        return (client or connect()).select(*selectors or (), **self._asdict())

    def select_required(self, selectors: list[str] | None, client: Client | None = None) -> Selection:
        """Like `select`, but require a selector or a filter, so that an omission selects nothing."""
        if not selectors and not any(self):
            raise InputError("say which job: an id, a name, `last`, or '*' for all yours (see `farm status`)")
        selection = self.select(selectors, client)
        if not selectors and selection.job_ids:
            selection.check_parameters()
        return selection


def _build_filters(user: str | None, **lists: list[str] | None) -> FilterOptions:
    return FilterOptions(user, **{name: tuple(values or ()) for name, values in lists.items()})


_option = partial(typer.Option, None, rich_help_panel="Selection")

with_filters = declare_option_group(
    "filters",
    _build_filters,
    {
        "user": (str, _option("-u", "--user", metavar="NAME", help="This owner's jobs, or `all`.")),
        "where": (
            list[str],
            _option(
                "--where",
                metavar="NAME=VALUE",
                help="Only tasks with this parameter. Repeatable.",
                autocompletion=_complete_parameter,
            ),
        ),
        "state": (
            list[str],
            _option(
                "--state",
                metavar="STATE,...",
                help="Only tasks in these states. Slurm's pending is queued, waiting or held.",
                autocompletion=_complete_state,
            ),
        ),
        "reason": (
            list[str],
            _option(
                "--reason",
                metavar="REASON,...",
                help="Only tasks with reason exit, signal, timeout, memory, launch, missing_output or lost.",
            ),
        ),
        "ran_on": (
            list[str],
            _option("--ran-on", metavar="NODE,...", help="Only tasks that last ran on these nodes."),
        ),
        "cause": (
            list[str],
            _option("--cause", metavar="ID,...", help="Only this group of `farm failures`."),
        ),
    },
)
"""Provides a command's parameter `filters: FilterOptions`."""

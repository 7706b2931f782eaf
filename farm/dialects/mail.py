"""Translate the schedulers' mail options to `--notify` and `--notify-on`."""

import re
from collections.abc import Mapping, Sequence

from farm.dialects.builder import JobBuilder
from farm.dialects.submission import get_username
from farm.model.notifications import is_mail_address

_QSUB_EVENTS = {"b": ["start"], "e": ["end"], "a": ["fail"], "n": []}
_SBATCH_EVENTS = {
    **{name: ["fail"] for name in ("FAIL", "TIME_LIMIT", "INVALID_DEPEND")},
    "BEGIN": ["start"],
    "END": ["end"],
    "ALL": ["start", "end"],
    "NONE": [],
}


def _add_subscriptions(
    builder: JobBuilder, kinds: Sequence[str], events_by_kind: Mapping[str, list[str]], recipients: str | None
) -> None:
    """Request mail for `kinds`. A recipient without a domain, by default the submitter, gets the sender's."""
    builder.ignored += [f"mail on {kind}" for kind in kinds if kind not in events_by_kind]
    events = [event for kind in kinds for event in events_by_kind.get(kind, ())]
    for name in re.findall(r"[^,\s]+", recipients or get_username()) if events else ():
        if is_mail_address(address := name if "@" in name else f"{name}@"):
            builder.append_option("notify", address)
            builder.options["notify_on"] = events
        else:
            builder.ignored.append(f"mail to {name} (not an address)")


def apply_qsub_mail(builder: JobBuilder, letters: str | None, recipients: str | None) -> None:
    """Apply the values of `-m` and `-M`."""
    _add_subscriptions(builder, (letters or "").replace(",", ""), _QSUB_EVENTS, recipients)


def apply_sbatch_mail(builder: JobBuilder, types: Sequence[str], recipients: str | None) -> None:
    """Apply the values of `--mail-type` and `--mail-user`."""
    _add_subscriptions(builder, [name.upper() for name in types], _SBATCH_EVENTS, recipients)

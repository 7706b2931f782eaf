"""`farm whoami` and `farm audit`."""

from typing import Annotated

import typer

from farm.cli.listing import Column, Listing, OutputFormat, get_json_encoder, with_output_format
from farm.cli.selection import Selectors, connect
from farm.display.steps import write_details
from farm.display.text import format_timestamp
from farm.model.quotas import QUOTA_RESOURCES, describe_quota
from farm.model.values import format_names
from farm.protocol.audit import ListAuditEntries
from farm.protocol.identity import GetIdentity

AUDIT_ENTRIES = Listing(
    ("at", "user", "actor", "action", "owner", "jobs", "detail"),
    (
        Column("TIME", lambda entry: format_timestamp(entry.at)),
        Column("USER", lambda entry: f"{entry.user} (via {entry.actor})" if entry.actor else entry.user),
        Column("ACTION", lambda entry: entry.action),
        Column("JOBS", lambda entry: format_names(list(map(str, entry.jobs))) if entry.jobs else ""),
        Column("DETAIL", lambda entry: entry.detail),
    ),
)


def show_identity(json: Annotated[bool, typer.Option("--json", help="Write JSON.")] = False) -> None:
    """Show your user name, role, quota and current use.

    Examples:
        farm whoami
    """
    identity = connect().transport.send(GetIdentity())
    status = identity.quota_status
    fields: dict[str, object] = {
        "user": identity.user,
        "uid": identity.uid,
        "role": "administrator" if identity.is_admin else "user",
        "farm": "shared" if identity.is_shared else "single-account",
    }
    if json:
        use = {name: getattr(status, name) for name in (*QUOTA_RESOURCES, "preemptible_cpus")}
        print(get_json_encoder()(fields | {"quota": status.quota.get_limits(), "use": use}))
    else:
        fields["use"] = describe_quota(status)
        write_details(f"User {fields.pop('user')}", fields.items())


@with_output_format
def list_audit_entries(output_format: OutputFormat, selectors: Selectors = None) -> None:
    """List who cancelled, held, altered or purged jobs, drained nodes or changed the configuration.

    On a shared farm, a user who is not an administrator sees only the entries for that user's jobs. A purged
    job is selected by its id.

    Examples:
        farm audit
        farm audit 12
    """
    client, job_ids = connect(), None
    if selectors:
        job_ids = [int(selector) for selector in selectors if selector.isdecimal()]
        if patterns := [selector for selector in selectors if not selector.isdecimal()]:
            job_ids += client.select(*patterns).job_ids
    AUDIT_ENTRIES.write(client.transport.stream(ListAuditEntries(job_ids)), output_format)

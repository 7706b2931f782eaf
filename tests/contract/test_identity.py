"""The caller's identity, the monitor's sign-in tokens, and the audit log."""

import pytest

import farm
from farm.protocol.audit import GetCancellation, ListAuditEntries
from farm.protocol.identity import CreateLoginLink, GetIdentity, RedeemLoginToken, RegisterMonitor
from tests.contract.transports import covers


@covers(GetIdentity, RegisterMonitor, CreateLoginLink, RedeemLoginToken)
def test_only_the_latest_login_token_is_valid_and_only_once(transport):
    assert transport.send(GetIdentity()).user == "alice"
    with pytest.raises(farm.RefusedError, match="no shared monitor"):
        transport.send(CreateLoginLink())
    transport.send(RegisterMonitor("http://head:5555/login"))
    links = [transport.send(CreateLoginLink()) for _ in range(2)]
    old, new = (link.removeprefix("http://head:5555/login?token=") for link in links)
    users = [transport.send(RedeemLoginToken(token)) for token in (old, new[:-1], "", "\udc80", new, new)]
    assert users == [None, None, None, None, "alice", None]


@covers(ListAuditEntries, GetCancellation)
def test_audit_log_names_the_user_and_outlives_a_purge(api, connect, simulate):
    simulate("n1", 1)
    job, bob = api.submit(["true"], hold=True), connect("bob")
    bob.select(job.id).alter(priority=3)
    bob.select(job.id).cancel()
    api.select(job.id).cancel()  # This changes nothing, so it is not logged.
    assert api.transport.send(GetCancellation(job.id)).startswith("bob at 20")
    assert "last cancelled by bob at 20" in job.why()[0]
    api.purge(job.id)
    api.drain("n1")
    api.set_config("admins", "ops,@wheel")
    entries = api.transport.stream(ListAuditEntries())
    assert [(entry.user, entry.action, entry.jobs, entry.detail) for entry in entries] == [
        ("bob", "alter", [1], "priority=3"),
        ("bob", "cancel", [1], ""),
        ("alice", "purge", [1], ""),
        ("alice", "drain", [], "node n1"),
        ("alice", "configure", [], 'set admins = ["ops", "@wheel"]'),
    ]
    assert len(list(api.transport.stream(ListAuditEntries([job.id])))) == 3
    assert api.transport.send(GetCancellation(job.id)) is None

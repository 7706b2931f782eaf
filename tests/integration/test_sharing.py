"""Converting a store to the shared mode."""

import pytest

import farm
from farm.store.jobs import read_jobs
from farm.store.sharing import share_farm


def submit_as(client, owner):
    with farm.Client(client.url, owner=owner) as owner_client:
        return owner_client.submit(["true"])


def test_old_and_new_jobs_get_their_owners_uid(client, accounts):
    submit_as(client, accounts.alice.name)
    submit_as(client, "no-such-account")
    share_farm(client.transport.connection)
    submit_as(client, accounts.bob.name)
    uids = [job.uid for job in read_jobs(client.transport.connection, [1, 2, 3])]
    assert uids == [accounts.alice.uid, None, accounts.bob.uid]
    with pytest.raises(farm.InputError, match="has no user 'no-such-account'"):
        submit_as(client, "no-such-account")


def test_conversion_is_refused_while_a_node_is_up(client, simulate):
    simulate("n1", 1)
    with pytest.raises(farm.RefusedError, match="farm node stop n1"):
        share_farm(client.transport.connection)

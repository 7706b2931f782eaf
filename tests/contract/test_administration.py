"""The contracts of the requests for the configuration, the store and purging."""

import json
from pathlib import Path

import pytest

import farm
from farm.protocol import codec
from farm.protocol.admin import CheckStore, GetServerInfo, ReadBackup
from farm.protocol.archive import ExportJobs, PurgeJobs
from farm.protocol.config import ApplyConfig, GetConfig
from tests.contract.transports import covers


@covers(GetConfig, ApplyConfig)
def test_a_stale_revision_does_not_replace_the_configuration(api):
    revision, original = api.transport.send(GetConfig())
    api.set_config("templates.small.limit.cpus", 2)
    assert api.transport.send(ApplyConfig(original, revision)) is False
    assert api.config().templates["small"].limit == {"cpus": 2}


@covers(CheckStore, GetServerInfo, ReadBackup)
def test_the_store_is_checked_described_and_copied(api):
    assert api.check() == []
    assert api.server()["maxmemory_policy"] == "noeviction"
    assert api.backup("copy.rdb") == Path("copy.rdb").stat().st_size
    assert Path("copy.rdb").read_bytes().startswith((b"REDIS", b"VALKEY"))


@covers(ExportJobs, PurgeJobs)
def test_a_purge_exports_and_deletes_only_ended_jobs(api):
    ended, live = api.submit(["true"], array="1-2"), api.submit(["true"])
    ended.cancel()
    purge = api.purge("*", export="jobs.jsonl")
    assert (purge.jobs, purge.live, api.select().job_ids) == ([ended.id], [live.id], [live.id])
    lines = Path("jobs.jsonl").read_text().splitlines()
    assert [json.loads(line)["record"] for line in lines] == ["job", "task", "task"]


@pytest.mark.parametrize(
    "value", [None, ("Unknown", {}), ("ListJobs", {}), ("ListHookAttempts", {"job_id": "1"})]
)
def test_a_malformed_request_is_an_input_error(value):
    with pytest.raises(farm.InputError, match="malformed request"):
        codec.decode_request(codec.encode_response(value))

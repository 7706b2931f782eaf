"""Lua and Python agree with the schema on every key, stored field, request, reply and error code."""

import re
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict

import pytest

import farm.store
from farm.store.connection import StoreConnection
from farm.store.packing import pack, unpack
from farm.store.schema import functions, messages, records
from farm.store.schema.keys import find_key_kind
from farm.store.schema.validation import find_mismatch

STORE = Path(farm.store.__file__).parent
SCRIPTS = {getattr(functions, name).name: get_args(hint) for name, hint in get_type_hints(functions).items()}
# A Lua variable with one of these names holds that record.
RECORD_VARIABLES = {
    "farm": records.FarmRecord,
    "job": records.JobRecord,
    "step": records.StepRecord,
    "node": messages.NodeWithClaims,
    "claim": records.ClaimRecord,
    "owner": records.OwnerRecord,
    "operation": records.OperationRecord,
    "part": records.OperationPart,
    "progress": records.OperationProgress,
    "item": records.WorkItem,
    "requirements": records.Requirements,
}


def read_lua(pattern="**/*.lua"):
    return "\n".join(re.sub("--.*", "", path.read_text()) for path in (STORE / "lua").glob(pattern))


def find_fields(source, variable):
    return set(re.findall(rf"\b{variable}\.([a-z_]+)\b(?!\()", re.sub(r'".*?"', "", source)))


def test_every_script_is_declared():
    assert set(SCRIPTS) == {
        path.stem for path in STORE.glob("lua/*/*.lua") if path.read_text().startswith("#!lua")
    }


@pytest.mark.parametrize("variable", RECORD_VARIABLES)
def test_lua_uses_only_declared_record_fields(variable):
    declared = set(get_type_hints(RECORD_VARIABLES[variable]))
    if variable == "step":
        declared |= {*get_type_hints(messages.SubmittedStep), *get_type_hints(records.ErasedStep)}
    used = find_fields(read_lua(), variable)
    assert used and not used - declared


def test_lua_uses_only_declared_request_fields():
    for name, (request_type, _) in SCRIPTS.items():
        assert find_fields(read_lua(f"*/{name}.lua"), "request") <= set(get_type_hints(request_type)), name
    declared = {field for request_type, _ in SCRIPTS.values() for field in get_type_hints(request_type)}
    assert find_fields(read_lua(), "request") <= declared


def test_every_declared_record_field_is_used_by_lua():
    words = set(re.findall(r"\w+", read_lua()))
    for record_type in filter(is_typeddict, vars(records).values()):
        assert (
            record_type in (records.JobMetadata, records.HealthCheck, records.AuditRecord)
            or not set(get_type_hints(record_type)) - words
        )


def test_error_codes_are_declared():
    codes = set(re.findall(r'(?:refuse|reject|error)\w*\("([a-z_]+)"', read_lua()))
    assert codes == set(get_args(messages.ErrorCode.__value__))


def test_keys_are_declared():
    python = "\n".join(path.read_text() for path in STORE.glob("*.py"))
    prefixes = set(re.findall(r'"(farm:[a-z_]+:?)', read_lua() + python))
    assert len(prefixes) > 40 and [prefix for prefix in prefixes if not find_key_kind(prefix)] == []


def test_requests_and_replies_have_declared_types(client, simulate, monkeypatch):
    call_script, called = StoreConnection.call_script_with_blobs, set()

    def validate_call(connection, name, request, *blobs):
        assert find_mismatch(request, SCRIPTS[name][0]) is None, name
        replies = call_script(connection, name, request, *blobs)
        assert find_mismatch(replies[0], SCRIPTS[name][1]) is None, name
        called.add(name)
        return replies

    monkeypatch.setattr(StoreConnection, "call_script_with_blobs", validate_call)
    client.set_config("lease", 100)
    node = simulate("n1", 2)
    first = client.submit(["true"], grid={"x": [1, 2, 3]}, retries=1, per_node=1, key="k", canary=1)
    second = client.submit(["true"], grid={"x": [1, 2, 3]}, after_each=first, match="x", time="1h")
    client.submit(["true"], env={f"V{index}": "x" * 100_000 for index in range(4)}, hold=True).cancel()
    second.alter(priority=3)
    node.run_all()
    third = client.submit(["true"], array="1-9")
    node.claim()
    assert client.nodes() and list(third.tasks()) and third.why()
    client.drain("n1", "maintenance")
    assert client.purge(second.id).jobs
    assert len(called) >= 14


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"colour": 1}, "farm:job:1[1:1].colour is not declared in StepRecord"),
        ({"total": "1"}, "farm:job:1[1:1].total is '1', not int"),
        ({"requirements": []}, "farm:job:1[1:1].requirements.resources is missing"),
    ],
)
def test_checker_reports_record_that_differs_from_schema(client, server, change, expected):
    client.submit(["true"])
    original = server.redis.hget("farm:job:1", "1:1")
    server.redis.hset("farm:job:1", "1:1", pack(unpack(original) | change))
    server.redis.set("farm:stray", 1)
    assert sorted(client.check()) == [expected, "the key farm:stray is not in the schema"]
    server.redis.hset("farm:job:1", "1:1", original)
    server.redis.delete("farm:stray")

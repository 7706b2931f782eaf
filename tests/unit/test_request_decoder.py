"""Fuzz the decoder of the server's socket: any input gives a request or an InputError."""

from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import farm
from farm.model.sweep.indices import IndexSet
from farm.protocol import codec
from farm.protocol.changes import ChangeTasks
from farm.protocol.query import JobPart, TaskQuery
from farm.protocol.submission import Submission, SubmitJobs

SCALARS = st.sampled_from([None, True, 0, -1, 2**63, 1e308, float("nan"), "", "a", b"", [], {}])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=5)


def build_samples():
    spec = farm.JobSpec.single(
        ["echo", "{x}"], array="1-9:2", grid=["x=1,2", "y=1..5"], each=[{"z": 1}], cwd="/"
    )
    spec.environment.clear()
    query = TaskQuery({1: [JobPart("main", IndexSet.parse("1-5,9"))]})
    requests = [SubmitJobs([Submission(spec, [], [])]), ChangeTasks(query, "alter", options={"cpus": 2})]
    return list(map(codec.encode_request, requests))


SAMPLES = build_samples()


def decode(data):
    with suppress(farm.InputError):
        assert type(codec.decode_request(data)) in codec.get_request_types().values()


def replace_each_value(value, replacement):
    """Yield a copy of `value` for each nested value, with that one replaced."""
    yield replacement
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for variant in replace_each_value(value[key], replacement):
            copy = value.copy()
            copy[key] = variant
            yield copy


@settings(max_examples=15)
@given(VALUES)
def test_any_value_in_any_field(replacement):
    for sample in SAMPLES:
        for variant in replace_each_value(msgpack.unpackb(sample, strict_map_key=False), replacement):
            decode(msgpack.packb(variant))


@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4))
def test_corrupted_bytes(sample, fraction, length, replacement):
    offset = int(fraction * len(sample))
    decode(sample[:offset] + replacement + sample[offset + length :])


@pytest.mark.parametrize(
    "data", [b"", b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x00", b"\xd4\x01z"], ids=len
)
def test_truncated_nested_and_oversized_input_is_rejected(data):
    with pytest.raises(farm.InputError, match="malformed request"):
        codec.decode_request(data)

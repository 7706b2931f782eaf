"""Test the timeout for a node that was told to stop immediately."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from farm.embedded import stopping
from farm.errors import UnconfirmedError


@pytest.mark.parametrize(
    ("options", "altered", "stuck"),
    [
        ({"grace": "10m"}, "1s", False),
        ({"grace": "1s"}, "10m", True),
        ({"grace": "1s", "time": "1h"}, "1s", True),
        ({"grace": "1s", "node_prepare": "true"}, "1s", False),
    ],
)
def test_timeout_uses_grace_period_from_time_of_claim(client, simulate, monkeypatch, options, altered, stuck):
    node, job = simulate(), client.submit(["true"], array="1-2", **options)
    assert node.claim()
    job.alter(grace=altered)
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=iter([0, 60]).__next__))
    stop_timeout = stopping.StopTimeout(node.connection)
    stop_timeout.check(client.nodes())
    with pytest.raises(UnconfirmedError, match="job 1 is stuck") if stuck else nullcontext():
        stop_timeout.check(client.nodes())

"""Test when a slow task triggers the lease renewal that ends its batch."""

from types import SimpleNamespace

import pytest

from farm.store.claims import Claim
from workers.clock import clock
from workers.runner.lease import Lease
from workers.shared_state import SharedState


@pytest.mark.parametrize(
    ("ordinals", "current", "first_duration", "due"),
    [
        ([4], 4, 0, 30),
        ([4, 5, 6], 4, 0, 0.025),
        ([4, 5, 6], 5, 9000, 0.025),
        ([4, 5, 6], 6, 9000, 0.034),
    ],
)
def test_renewal_is_due_within_batch_window_unless_claim_has_one_task(ordinals, current, first_duration, due):
    claim = Claim(1, "task", 1, "", ordinals, [1] * len(ordinals), 1, [], lease=120)
    sent = clock()
    lease = Lease(
        None, claim, sent, 0.025, SimpleNamespace(recalled=False), SimpleNamespace(shared_state=SharedState())
    )
    lease.first_duration = first_duration
    since = sent if len(ordinals) == 1 else lease.received
    assert lease.poll(current, lease.received) - since == pytest.approx(due)

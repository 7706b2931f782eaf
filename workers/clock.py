"""The clock on which a node measures leases and time limits."""

import time
from functools import partial

clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
"""Return monotonic seconds that, like the store's clock, include the time of a system suspend."""

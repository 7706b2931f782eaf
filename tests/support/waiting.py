import time


def wait_until(condition, description="the condition", timeout=30):
    """Poll `condition` until it returns a true value, and return that. Fail after `timeout` seconds."""
    deadline, interval = time.monotonic() + timeout, 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(interval)
        interval = min(interval * 1.5, 0.05)
    return value

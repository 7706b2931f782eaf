import resource

import pytest

from workers import spool


def test_partial_write_is_not_completed_by_stale_bytes(tmp_path):
    size = 100_000
    writer, limits = spool.Spool(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.add(1, (0, "succeeded", b"", b"a" * size))
    assert spool.read_spool(tmp_path, 1) == ([(0, "succeeded", b"", b"a" * size)], True)
    writer.rewind()
    # A file size limit leaves the same partial entry as SIGKILL during the write.
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(OSError, match="No space"):
            writer.add(2, (1, "succeeded", b"", b"b" * size))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert spool.read_spool(tmp_path, 2)[0] == []

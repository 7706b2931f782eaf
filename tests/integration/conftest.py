from pathlib import Path

import pytest

from tests.support.dialects import make_command_caller


@pytest.fixture
def call(client, capfd, tmp_path, monkeypatch):
    """A function that calls another scheduler's command in process, with the job script a.sh available."""
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("a.sh").write_text("#!/bin/sh\ntrue\n")
    return make_command_caller(capfd)

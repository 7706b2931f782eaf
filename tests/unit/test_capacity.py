import os

import pytest

from farm import capacity


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(capacity, "CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    return write_files


def test_lowest_limit_among_ancestor_cgroups_applies(cgroups):
    files = {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}
    cgroups("0::/job/step\n", files | {"job/memory.max": "max", "job/step/memory.max": "1048576"})
    assert (capacity.detect_cpu_count(), capacity.detect_memory()) == (3, 1 << 20)


def test_cgroup_v1_limits_are_read(cgroups):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    cgroups("4:cpu,cpuacct:/docker/x\n3:memory:/y\n", files | {"memory/y/memory.limit_in_bytes": "2097152"})
    assert (capacity.detect_cpu_count(), capacity.detect_memory()) == (4, 2 << 20)


def test_cpu_count_follows_affinity_without_quota(cgroups):
    cgroups("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert capacity.detect_cpu_count() == 16


@pytest.mark.parametrize(
    ("visible", "ids"),
    [("", []), ("-1", []), ("2, 0", ["2", "0"]), ("GPU-ab,-1,3", ["GPU-ab"]), ("NoDevFiles", [])],
)
def test_cuda_visible_devices_is_parsed(monkeypatch, visible, ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert capacity.detect_gpus() == ids

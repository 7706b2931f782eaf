"""Detect the CPUs, memory and GPUs available to this process, also in a container or an allocation."""

import math
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from farm.model.job.context import GPU_VISIBILITY_VARIABLES

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _read_cgroup_files(controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the words in the files `names` of each cgroup of this process, and of its ancestors."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError):
                yield [
                    word
                    for name in names
                    for word in (CGROUPS / controllers / group / name).read_text().split()
                ]


def detect_cpu_count() -> int:
    """Return the number of usable CPUs, as limited by CPU affinity and cgroup quotas."""
    quotas = [
        *_read_cgroup_files("cpu", "cpu.max"),
        *_read_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *limits])


def detect_memory() -> int:
    """Return the usable memory in bytes, as limited by physical memory and cgroups."""
    limits = [
        *_read_cgroup_files("memory", "memory.max"),
        *_read_cgroup_files("memory", "memory.limit_in_bytes"),
    ]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for (limit,) in limits if limit.isdigit())])


def get_gpu_order() -> str:
    """Return the CUDA_DEVICE_ORDER under which the node's GPU indices are meant.

    nvidia-smi numbers cards by PCI bus, whereas CUDA by default puts the fastest first.
    """
    configured = os.environ.get("CUDA_DEVICE_ORDER") if "CUDA_VISIBLE_DEVICES" in os.environ else None
    return configured or "PCI_BUS_ID"


def detect_gpus() -> list[str]:
    """Return the ids of the visible GPUs, in the format of CUDA_VISIBLE_DEVICES."""
    has_nvidia = shutil.which("nvidia-smi")
    names = ["CUDA_VISIBLE_DEVICES"] if has_nvidia else GPU_VISIBILITY_VARIABLES
    visible = next((os.environ[name] for name in names if name in os.environ), None)
    if visible is not None:
        ids = [part.strip() for part in visible.split(",")]
        # CUDA ignores everything from the first invalid entry on, so "-1" hides all devices.
        valid = [part.isdigit() or part.startswith(("GPU-", "MIG-")) for part in ids]
        return ids[: [*valid, False].index(False)]
    if not has_nvidia:
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return listing.stdout.split() if listing.returncode == 0 else []


def get_gpu_variables(gpus: Sequence[str]) -> dict[str, str]:
    """Return the variables that show a task only the devices `gpus`."""
    devices = ",".join(gpus)
    # ROCR_VISIBLE_DEVICES filters first, and HIP and OpenCL number what it leaves from 0.
    ordinals = ",".join(map(str, range(len(gpus))))
    return {
        "CUDA_VISIBLE_DEVICES": devices,
        "CUDA_DEVICE_ORDER": get_gpu_order(),
        "ROCR_VISIBLE_DEVICES": devices,
        "HIP_VISIBLE_DEVICES": ordinals,
        "GPU_DEVICE_ORDINAL": ordinals,
    }

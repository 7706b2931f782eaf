"""Measure the memory of this process's descendants through /proc."""

import ctypes
import os
import re
from contextlib import suppress
from typing import NamedTuple

from workers import processes

_SIZE_FIELD = re.compile(rb"\n(\w+):\s+(\d+) kB")
_MAPPING = re.compile(
    rb"^\S+ \S+ \S+ (\w+):(\w+) (\d+) .*\(deleted\)\n(?s:.*?)^Pss:\s+(\d+)(?s:.*?)^Anonymous:\s+(\d+)",
    re.MULTILINE,
)
# libc has no wrapper for kcmp(2).
_KCMP_NUMBER = {"x86_64": 312, "aarch64": 272, "riscv64": 272, "ppc64le": 354}.get(os.uname().machine)
_KCMP_VM = 1
_libc = ctypes.CDLL(None)

type FileId = tuple[int, int]
"""A device number and an inode number."""


class Usage(NamedTuple):
    """The memory of a process tree."""

    resident_kib: int
    pinned_kib: int
    """The resident size less mapped disk files, which the kernel can drop."""
    largest_peak_kib: int
    """The largest high-water mark of a single process."""
    may_overcount: bool
    """Whether a page can appear in several terms of the sums."""

    def limit_to(self, bound: Usage) -> Usage:
        """Return this usage with sums that are no larger than those of `bound`."""
        return self._replace(
            resident_kib=min(self.resident_kib, bound.resident_kib),
            pinned_kib=min(self.pinned_kib, bound.pinned_kib),
        )


def read_sizes(pid: int, name: str = "status") -> dict[bytes, int]:
    """Return the sizes in KiB from `status` or `smaps_rollup`, or {} if the file cannot be read."""
    return {field: int(size) for field, size in _SIZE_FIELD.findall(processes.read_proc_file(pid, name))}


def _shares_address_space(first: int, second: int) -> bool:
    """Return whether two threads have one address space, as a vfork child and its parent do."""
    arguments = map(ctypes.c_long, (first, second, _KCMP_VM, 0, 0))
    if _KCMP_NUMBER and (order := _libc.syscall(ctypes.c_long(_KCMP_NUMBER), *arguments)) >= 0:
        return bool(order == 0)
    # Containers and non-dumpable processes deny kcmp. A forked child differs from its parent at least in
    # RssFile, since fork does not copy the page tables of file mappings.
    return read_sizes(first) == read_sizes(second)


def _find_distinct_threads(threads: dict[int, int]) -> list[int]:
    """Return one thread for each address space. `threads` maps each pid to a live thread of it."""
    distinct = []
    for pid, thread in threads.items():
        fields = processes.read_stat(pid) if len(threads) > 1 else None
        parent_thread = fields and threads.get(int(fields[1]))
        if not (parent_thread and _shares_address_space(parent_thread, thread)):
            distinct.append(thread)
    return distinct


def _find_memory_files(thread: int) -> dict[FileId, int]:
    """Return the KiB of each open memfd and unlinked POSIX shared memory object."""
    sizes = {}
    for path, target in processes.list_descriptors(thread):
        if target.startswith(("/memfd:", "/dev/shm/")) and target.endswith(" (deleted)"):
            with suppress(OSError):
                status = os.stat(path)
                sizes[status.st_dev, status.st_ino] = status.st_blocks // 2
    return sizes


def _measure_mapped_kib(thread: int, files: dict[FileId, int]) -> int:
    """Return the part of a process's proportional size that consists of pages of `files`."""
    return sum(
        max(0, int(share) - int(copied))
        for major, minor, inode, share, copied in _MAPPING.findall(processes.read_proc_file(thread, "smaps"))
        if (os.makedev(int(major, 16), int(minor, 16)), int(inode)) in files
    )


def measure_descendants(*, proportional: bool) -> Usage:
    """Sum the memory of all descendants. With `proportional`, which is slower, shared pages count once."""
    threads = {
        pid: thread for pid in processes.list_descendants() if (thread := processes.find_live_thread(pid))
    }
    files = {key: size for thread in threads.values() for key, size in _find_memory_files(thread).items()}
    resident_kib = pinned_kib = sum(files.values())
    largest_peak_kib = 0
    # Sizes are read after the comparison, so a vfork child that calls exec in between is not counted twice.
    for thread in _find_distinct_threads(threads):
        shares = read_sizes(thread, "smaps_rollup") if proportional else None
        sizes = read_sizes(thread)
        largest_peak_kib = max(largest_peak_kib, sizes.get(b"VmHWM", 0))
        own_pinned_kib = sizes.get(b"RssAnon", 0) + sizes.get(b"RssShmem", 0)
        if shares:
            counted_kib = _measure_mapped_kib(thread, files) if files else 0
            resident_kib += shares[b"Pss"] - counted_kib
            # Linux before 5.3 does not split Pss by kind.
            pinned_share_kib = shares.get(b"Pss_Anon", shares[b"Pss"]) + shares.get(b"Pss_Shmem", 0)
            pinned_kib += min(pinned_share_kib, own_pinned_kib) - counted_kib
        else:
            # Only root can read the shares of a non-dumpable process, so its whole size counts.
            resident_kib += sizes.get(b"VmRSS", 0)
            pinned_kib += own_pinned_kib
    return Usage(resident_kib, pinned_kib, largest_peak_kib, len(threads) > 1 or bool(files))

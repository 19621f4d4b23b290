"""How many threads are worth running."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may use, within its container's CPU quota.

    Efficiency cores count only if it has no others, since each layer of a pass waits for the slowest thread.
    """
    if sys.platform == "darwin":
        return _mac_cores()
    topology, allowed = root / "sys/devices/system/cpu", os.sched_getaffinity(0)
    fast = allowed - _efficiency_cpus(root, allowed) or allowed
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast}
    return max(1, min([len(cores), *_quotas(root)]))


@functools.cache
def _mac_cores() -> int:
    """Only Apple's own processors have performance levels."""
    answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, check=False)
    return int(answer.stdout or 0) or psutil.cpu_count(logical=False) or 1


def _efficiency_cpus(root: Path, cpus: set[int]) -> set[int]:
    """Intel's are listed, as in `8-15,20`. Arm's have less than half of the largest capacity."""
    spans = (span.split("-") for span in _read(root / "sys/devices/cpu_atom/cpus").split(",") if span)
    capacities = {cpu: int(_read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in cpus}
    listed = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    largest = max(capacities.values())
    return listed | {cpu for cpu, capacity in capacities.items() if 2 * capacity < largest}


def _quotas(root: Path) -> list[int]:
    """The whole cores allowed by this process's control groups and their ancestors, in version 2 or 1."""
    quotas = []
    for membership in _read(root / "proc/self/cgroup").splitlines():
        group = Path(membership.split(":", 2)[2].lstrip("/"))
        for ancestor in (group, *group.parents):
            old = root / "sys/fs/cgroup/cpu" / ancestor
            limit = _read(root / "sys/fs/cgroup" / ancestor / "cpu.max")
            quota, _, period = (
                limit or f"{_read(old / 'cpu.cfs_quota_us')} {_read(old / 'cpu.cfs_period_us')}"
            ).partition(" ")
            if quota.isdecimal() and period.isdecimal():
                quotas.append(int(quota) // int(period))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

"""How many threads are worth running."""

import os
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may use, within its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
    return max(1, min([len(cores), *_quotas(root)]))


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

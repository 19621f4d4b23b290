import os
import subprocess
import sys

import psutil
import pytest

from foredraft.ops import cores
from foredraft.ops.cores import usable_cores


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
        ({"sys/devices/cpu_atom/cpus": "2-4,7"}, 4),
        ({"sys/devices/cpu_atom/cpus": "0-15"}, 8),
        ({f"sys/devices/system/cpu/cpu{i}/cpu_capacity": str([1024, 870, 870, 446][i % 4]) for i in range(8)}, 6),
        ({"sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_affinity_siblings_efficiency_cores_and_quotas_bound_the_threads(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    for name, text in ({"proc/self/cgroup": "0::/a/b"} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(("answer", "expected"), [(b"6\n", 6), (b"", 10)])
def test_a_mac_uses_its_performance_cores(monkeypatch, answer, expected):
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0, answer))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    assert cores._mac_cores.__wrapped__() == expected

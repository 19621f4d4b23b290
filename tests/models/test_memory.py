from types import SimpleNamespace

import psutil
import pytest

from foredraft.runtime.memory import available_bytes

MACHINE = 10_000


def v2(group, limit, usage):
    stat = "anon 1\nfile 900\nshmem 870\nactive_file 10\ninactive_file 20\n"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": stat}
    return {f"sys/fs/cgroup/{group}/{name}": text for name, text in files.items()}


def v1(group, limit, usage):
    stat = "inactive_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{group}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, MACHINE, id="not Linux"),
        pytest.param("0::/", v2("", "max", 400), MACHINE, id="no limit"),
        pytest.param("0::/", v2("", 50_000, 400), MACHINE, id="limit above the machine"),
        pytest.param("0::/", v2("", 1000, 400), 630, id="page cache is free"),
        pytest.param("0::/", v2("", 1000, 2000), 0, id="over the limit"),
        pytest.param("0::/a/b", v2("a/b", 5000, 400) | v2("a", 1000, 900), 130, id="tighter ancestor"),
        pytest.param("0::/", {"sys/fs/cgroup/memory.max": 9, "sys/fs/cgroup/memory.current": 4}, 5, id="only totals"),
        pytest.param("5:cpu:/x\n4:memory:/a\n0::/", v1("a", 1000, 400) | v1("x", 1, 1), 630, id="v1"),
        pytest.param("4:memory:/docker/abc", v1("", 1000, 400), 630, id="v1 in a container"),
    ],
)
def test_available_bytes(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    assert available_bytes(tmp_path) == expected

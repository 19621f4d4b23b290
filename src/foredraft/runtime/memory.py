"""How much more memory this process can use."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class _Controller:
    """Where one version of Linux's control groups keeps a group's memory figures."""

    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, ...]


_V1 = _Controller(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Controller("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


def available_bytes(root: Path = Path("/")) -> int:
    """The machine's free memory, or less in a container or under `ulimit`. The page cache counts as free."""
    headrooms = [*(_headroom(group, controller) for group, controller in _groups(root)), *_process_headrooms()]
    return min([int(psutil.virtual_memory().available), *(room for room in headrooms if room is not None)])


def _process_headrooms() -> Iterator[int]:
    """`ulimit -v` and `-d` count memory that is only reserved, as the KV cache and each thread's heap at first are."""
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(0, limit - taken)


def _groups(root: Path) -> Iterator[tuple[Path, _Controller]]:
    """This process's memory groups and their ancestors, whose limits bind it too."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, names, path = membership.split(":", 2)
        if not names or "memory" in names.split(","):
            controller, group = _V1 if names else _V2, Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / controller.mount / ancestor, controller


def _headroom(group: Path, controller: _Controller) -> int | None:
    """The bytes left under a group's limit, or None if it has no limit or is hidden, as a container's host's are."""
    try:
        limit, usage = (int((group / name).read_text()) for name in (controller.limit, controller.usage))
    except (OSError, ValueError):
        return None
    try:
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:  # Some sandboxes give only the totals.
        stats = {}
    return max(0, limit - usage + sum(int(stats.get(name, 0)) for name in controller.page_cache))

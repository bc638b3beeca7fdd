"""The cgroups of a test node, which lie below this process's own under either version."""

import contextlib
import errno
import os
import shlex
import signal
from pathlib import Path

from testbed.shell import wait_for

_ROOT = Path("/sys/fs/cgroup")


def unified() -> bool:
    """Whether this machine has cgroup v2 alone.

    There a cgroup that holds a process, as ours does, can give its children no controller.
    """
    return (_ROOT / "cgroup.controllers").exists()


class Cgroups:
    """One new child in each hierarchy."""

    def __init__(self, name: str) -> None:
        entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
        self._folders = [
            _ROOT / hierarchy.removeprefix("name=") / path.lstrip("/") / name
            for _, hierarchy, path in entries
            if bool(hierarchy) != unified()
        ]

    def create(self) -> list[str]:
        """Returns the words that run a command in them."""
        for folder in self._folders:
            folder.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (folder / setting).exists():
                    (folder / setting).write_text((folder.parent / setting).read_text())
        joins = [f"echo 0 > {shlex.quote(str(folder / 'cgroup.procs'))}" for folder in self._folders]
        return ["sh", "-c", " && ".join([*joins, 'exec "$@"']), "-"]

    def processes(self) -> list[int]:
        found: list[int] = []
        for folder, _, _ in os.walk(self._folders[0]):
            with contextlib.suppress(OSError):
                found += map(int, Path(folder, "cgroup.procs").read_text().split())
        return found

    def remove(self) -> None:
        """Ends whatever still runs in them."""

        def emptied() -> bool:
            for pid in (left := self.processes()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not left

        wait_for(emptied, "a node's processes to end")
        wait_for(self._removed, "a node's cgroups to be released")

    def _removed(self) -> bool:
        """A killed process leaves the list before it has quite gone, which is slow if it held a GPU."""
        try:
            for cgroup in self._folders:
                for folder, _, _ in os.walk(cgroup, topdown=False):
                    os.rmdir(folder)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

"""The output folder. One job owns it, and a model appears in it only once it has passed every check."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gaugelasso.errors import FolderInUseError, InputError
from gaugelasso.files import read_json, write_json

VERSION = 1
OPTIONS_SINCE: dict[str, Any] = {
    "refit": False,
    "pair_field": None,
    "target_speedup": None,
    "drop": [],
    "generated": 0,
}
"""What the first release's records mean by leaving these out."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._work = path, path / ".gaugelasso"
        self.checkpoint, self.staging = self._work / "checkpoint", self._work / "staging"
        self.generated, self._record = self._work / "generated", self._work / "job.json"
        self.report, self.plot, self.rejected = path / "report.json", path / "report.png", path / "rejected"

    def check_free(self) -> None:
        try:
            names = {entry.name for entry in self.path.iterdir()} - {"lost+found"}
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the output folder: {error.strerror}") from error
        if names and self._work.name not in names:
            raise FolderInUseError(
                f"{self.path} is in use: it already holds {min(names)}; choose an empty folder"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock with the process, so a kill leaves none behind."""
        self.check_free()
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            lock = (self._work / "lock").open("a")
        except OSError as error:
            raise InputError(f"cannot write to the output folder {self.path}: {error.strerror}") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderInUseError(
                    f"{self.path} is in use by a compaction that is still running"
                ) from None
            yield

    def begun(self) -> dict[str, Any]:
        """The record of the job whose work is here, or nothing."""
        if self._record.exists() and (self.checkpoint.exists() or self.report.exists()):
            return OPTIONS_SINCE | dict(read_json(self._record)["job"])
        return {}

    def claim(self, identity: dict[str, Any]) -> None:
        """Records what the job is. Work that another job left here is never overwritten."""
        if earlier := self.begun():
            if changed := [key for key, value in earlier.items() if identity.get(key) != value]:
                raise FolderInUseError(
                    f"{self.path} is in use by a job with another {', '.join(changed)}; "
                    "repeat that job's command to resume it, or choose another folder"
                )
        elif strangers := {entry.name for entry in self.path.iterdir()} - {"lost+found", self._work.name}:
            raise FolderInUseError(f"{self.path} is in use: it already holds {min(strangers)}")
        else:
            self.generated.unlink(missing_ok=True)
        write_json(self._record, {"version": VERSION, "job": identity})
        shutil.rmtree(self.staging, ignore_errors=True)

    def publish(self, report: dict[str, Any]) -> None:
        """Moves the staged export into place. The report comes last, and marks the job as finished."""
        shutil.rmtree(self.rejected, ignore_errors=True)
        if report["status"] != "ok":
            self.staging.replace(self.rejected)
            write_json(self.report, report)
            return
        # A loader starts from the description, so that follows the files it describes.
        for entry in sorted(
            self.staging.iterdir(), key=lambda e: e.name in ("config.json", "gaugelasso.json")
        ):
            shutil.rmtree(self.path / entry.name, ignore_errors=True)
            entry.replace(self.path / entry.name)
        self.staging.rmdir()
        write_json(self.report, report)
        self.checkpoint.unlink(missing_ok=True)

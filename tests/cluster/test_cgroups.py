"""A node's cgroups go even when its processes are slow to."""

import errno
import os

import pytest

from testbed import cgroups


def refusing(monkeypatch, tmp_path, errors):
    """A node with one container's cgroup, whose first removals fail with these errors."""
    remove, node = os.rmdir, cgroups.Cgroups("node")
    (tmp_path / "node/container").mkdir(parents=True)

    def rmdir(folder):
        if errors:
            raise OSError(errors.pop(), "refused")
        remove(folder)

    monkeypatch.setattr(node, "_folders", [tmp_path / "node"])
    monkeypatch.setattr(os, "rmdir", rmdir)
    return node


def test_a_cgroup_that_lists_no_process_and_is_still_busy_is_waited_for(monkeypatch, tmp_path):
    refusing(monkeypatch, tmp_path, [errno.EBUSY] * 2).remove()
    assert not (tmp_path / "node").exists()


def test_any_other_refusal_is_raised(monkeypatch, tmp_path):
    with pytest.raises(PermissionError):
        refusing(monkeypatch, tmp_path, [errno.EACCES]).remove()

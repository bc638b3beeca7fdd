"""The GPU node's waits end with the cause, since each second there is a GPU's."""

import pytest

from testbed.gpu import failures

pytestmark = pytest.mark.apiserver


def test_a_pod_that_never_starts_ends_the_wait_with_its_events(control_plane, namespace, monkeypatch):
    monkeypatch.setattr(failures, "_STARTS_WITHIN_S", 0)
    spec = {"containers": [{"name": "main", "image": "none"}], "nodeSelector": {"no": "node"}}
    metadata = {"name": "stuck", "labels": {"test": namespace}}
    control_plane.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace)
    with pytest.raises(RuntimeError, match=r"(?s)stuck has not started.*FailedScheduling"):
        failures.wait_on_pods(control_plane, f"test={namespace}", lambda: None, "nothing", timeout=12)

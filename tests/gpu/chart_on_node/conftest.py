"""One real node on this host's GPU. It ends with this folder's tests, which run before the host's own."""

import time

import pytest

from testbed.cluster import running
from testbed.gpu.cluster import GpuCluster, obstacle
from testbed.gpu.failures import OWN_PODS, wait_on_pods
from testbed.shell import unwind_on_signals
from tests.gpu.support import need


@pytest.fixture(scope="package")
def kubelets(gpu):
    reason = obstacle()
    need(not reason, reason)
    unwind_on_signals()
    with running(GpuCluster, 1) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def install_s(kubelets):
    """From `helm install` to a probed, healthy GPUTopology."""
    started = time.monotonic()
    kubelets.install(kubelets.values)
    wait_on_pods(kubelets, OWN_PODS, kubelets.healthy_gpu, "a healthy GPU")
    return time.monotonic() - started


@pytest.fixture(scope="package")
def cluster(kubelets, install_s):
    kubelets.deploy()
    return kubelets


@pytest.fixture(scope="module", autouse=True)
def vacated_after_module(cluster):
    """Also after a fixture that failed halfway."""
    yield
    if cluster.component("operator"):
        cluster.vacate()


@pytest.fixture
def vacated_after(cluster):
    """After the report of a failure, which needs the pods' logs."""
    yield
    cluster.vacate()

"""The first tutorial on the real GPU, with this host's vLLM in the place of vLLM's image."""

import pytest

from benchmarks.vllm.server import SERVE
from testbed.gpu.hostimage import IMAGE, MODEL
from tests.gpu.chart_on_node.pods import COMPILED_ONCE, START_S
from tests.gpu.support import need_module
from tests.manual.first_partition import answer, follow, tenants_drawn

pytestmark = pytest.mark.gpu


def hosts_vllm(container):
    (name,) = container["args"]
    return {
        "image": IMAGE,
        "command": ["python", *SERVE],
        "args": [str(MODEL), f"--served-model-name={name}"],
        "env": COMPILED_ONCE,
        "readinessProbe": {**container["readinessProbe"], "periodSeconds": 1},
    }


def test_the_first_tutorial_leads_from_no_chart_to_vllm_answering_in_a_partition(kubelets, tmp_path):
    need_module("vllm")
    printed = follow(kubelets, tmp_path, hosts_vllm, timeout=START_S)
    assert "Paris" in answer(printed)
    assert tenants_drawn(printed) == [("hello", "32"), ("hello", "32"), ("plain", "32")]

"""One manifest takes a real model through its Job and its gate to unmodified vLLM."""

import json
import statistics

import httpx
import pytest

from benchmarks.vllm.pipeline import PARTITION, fill_claim, manifest, serving
from benchmarks.vllm.server import MODEL_NAME
from testbed.shell import wait_for
from tests.gpu.chart_on_node.pods import START_S
from tests.gpu.support import need_module

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3 * START_S)]

TEXT = "A function is called with its arguments, and it returns a value to the code that called it."


def log_probabilities(folder):
    """Of each token of the text after the first, by transformers on the CPU."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).flatten().tolist()


def test_vllm_answers_from_the_export_that_the_job_made_in_its_partition(cluster):
    need_module("vllm")
    claim = fill_claim(cluster)
    cluster.create(manifest("small", {"targetFMA": 0.8, "steps": 300, "maxLossIncrease": 0.5}))

    def compacting():
        return cluster.gpu()["status"].get("assignments"), cluster.items("jobs", "default")

    wait_for(lambda: all(compacting()), "the Job and its partition", timeout=45)
    (entry,), (job,) = compacting()
    assert (entry["purpose"], len(entry["sms"])) == ("Compaction", PARTITION["sms"])
    assert entry["pod"].startswith(job["metadata"]["name"])

    status, pod = serving(cluster, "small", timeout=2 * START_S)
    result, url = status["model"], cluster.url(pod, 8000)
    report = json.loads((claim / result["path"] / "report.json").read_text())
    print(result)
    assert (result["export"], report["settings"]["device"][:4]) == ("stock", "cuda")

    def ask(path, **body):
        body |= {"model": MODEL_NAME, "temperature": 0, "max_tokens": 16}
        return (
            httpx.post(url + path, json=body, timeout=60, trust_env=False)
            .raise_for_status()
            .json()["choices"][0]
        )

    assert ask("/v1/chat/completions", messages=[{"role": "user", "content": "Say hello."}])["message"][
        "content"
    ]
    served = ask("/v1/completions", prompt=TEXT, echo=True, logprobs=1)["logprobs"]["token_logprobs"][1:]
    export, original = (
        statistics.mean(abs(a - b) for a, b in zip(log_probabilities(claim / folder), served, strict=False))
        for folder in (result["path"], "original")
    )
    assert export < min(0.1, original / 2)
    assert (result["fmaKept"] <= 0.8, result["lossIncrease"] <= 0.5) == (True, True), result

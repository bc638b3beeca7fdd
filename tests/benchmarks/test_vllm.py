"""The vLLM benchmark's arithmetic and traffic. Its servers need a GPU."""

import asyncio
import itertools
import json
import os
import subprocess

import pytest
from aiohttp import test_utils, web

from benchmarks.vllm.compacted import CASES, side_by_side
from benchmarks.vllm.load import Reply, summary, window
from benchmarks.vllm.modes import modes, servers_of, waves
from benchmarks.vllm.report import headline, tables
from benchmarks.vllm.turns import FIGURES, ratios, take_turns
from floorplan_core.api.workload import InferenceWorkload
from testbed.shell import REPOSITORY


def test_latencies_are_the_chats_and_rates_count_only_the_window():
    chats = [
        Reply(100, 10.0, [(10.05, 1), (10.06, 1), (10.09, 2)]),
        Reply(200, 11.9, [(12.1, 1), (12.12, 1)]),
    ]
    batches = [Reply(2048, 9.0, [(9.5, 1), (10.5, 1)]), Reply(2048, 9.0, [(11.0, 1)]), Reply(2048, 11.9)]
    assert summary(chats, batches, 10, 12) == {
        "chat_requests": 2,
        "first_token_p50_ms": 50,
        "first_token_p99_ms": 200,
        "between_tokens_p50_ms": 20,
        "between_tokens_p99_ms": 30,
        "chat_tokens_a_second": 52,
        "batch_tokens_a_second": 1025,
    }


def traffic(roles, seed, missing=0):
    """The prompts that each server of a window was sent, and the window's summary."""
    prompts = {}

    async def complete(request):
        body = await request.json()
        prompts.setdefault(request.match_info["server"], []).append(body["prompt"])
        await asyncio.sleep(0.3)
        counts = range(1, body["max_tokens"] + 1 - missing)
        chunks = [json.dumps({"usage": {"completion_tokens": count}}) for count in [*counts, counts[-1]]]
        return web.Response(text="".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"]))

    async def run():
        app = web.Application()
        app.router.add_post("/{server}/v1/completions", complete)
        async with test_utils.TestServer(app) as server:
            return await window([str(server.make_url(f"/{n}")) for n in range(4)], roles, 0.6, seed)

    return prompts, asyncio.run(run())


def test_a_seed_gives_every_mode_the_same_chats_and_batch_servers_are_kept_full():
    alone, _ = traffic(["chat"], seed=0)
    beside, measured = traffic(["chat", "batch"], seed=0)
    assert alone == {"0": beside["0"]}
    assert measured["chat_requests"] == len(beside["0"]) > 0
    assert len(beside["1"]) > 16
    assert {len(prompt) for prompt in beside["1"]} == {2048}


def test_the_compacted_models_ratio_is_taken_repeat_by_repeat():
    speeds = {"compacted": (300, 110, 240), "original": (200, 100, 120)}
    runs = [
        {"model": name, "batch_tokens_a_second": speeds[name][repeat], "answer_tokens_a_second": 50}
        for repeat in range(3)
        for name in speeds
    ]
    assert ratios(runs, "compacted") == {
        "batch_tokens_a_second": {"median": 1.5, "least": 1.1, "most": 2},
        "answer_tokens_a_second": {"median": 1, "least": 1, "most": 1},
    }


def test_each_repeat_gives_every_server_the_same_seed_and_another_goes_first(monkeypatch):
    asked = []

    async def answered(urls, roles, seconds, seed):
        asked.append((*urls, roles[0], seed))
        return {"batch_tokens_a_second": 100, "between_tokens_p50_ms": 4}

    monkeypatch.setattr("benchmarks.vllm.turns.window", answered)
    monkeypatch.setattr("benchmarks.vllm.turns._SETTLED_S", 0)
    runs = list(take_turns({"one": "a", "other": "b"}, 2, 1, lambda: 60))
    turns = [("a", 0), ("b", 0), ("b", 1), ("a", 1)]
    assert asked[2:] == [(url, role, seed) for url, seed in turns for role in ("batch", "chat")]
    assert runs[2] == {
        "model": "other",
        "repeat": 1,
        "batch_tokens_a_second": 100,
        "batch_gpu_busy_percent": 60,
        "answer_tokens_a_second": 250,
    }


@pytest.mark.parametrize("name", CASES)
def test_a_compacted_case_is_a_valid_workload_and_times_its_job_in_as_many_sms_as_it_serves_in(name):
    spec = InferenceWorkload.parse(side_by_side(name, CASES[name], {})).spec
    assert spec.partition.sms == CASES[name].sms
    assert spec.model.compaction.partition.sms == spec.partition.sms or "targetFMA" in CASES[name].budget


def test_the_container_starts_three_servers_that_differ_only_in_their_model_and_port(tmp_path):
    (container,) = side_by_side("a", CASES["fma-8"], {})["spec"]["template"]["spec"]["containers"]
    (tmp_path / "python").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "python").chmod(0o755)
    command = [part.replace("$(FLOORPLAN_MODEL_PATH)", "/m") for part in container["command"]]
    printed = subprocess.check_output(command, env={"PATH": f"{tmp_path}:{os.defpath}"}, text=True)
    servers = [set(line.split()) for line in printed.splitlines()]
    assert sorted(sorted(words - set.intersection(*servers)) for words in servers) == [
        ["--port=8000", "/m"],
        ["--port=8001", "/m/../../original"],
        ["--port=8002", "--quantization=fp8", "/m/../../original"],
    ]


def test_an_answer_that_is_cut_short_fails_the_run():
    with pytest.raises(ExceptionGroup) as failures:
        traffic(["chat"], seed=0, missing=1)
    assert failures.group_contains(RuntimeError, match="gave 63 tokens of 64")


def test_the_readme_and_the_manual_give_the_stored_figures():
    results = json.loads((REPOSITORY / "benchmarks/vllm/results/vllm.json").read_text())
    assert headline(results) in (REPOSITORY / "README.md").read_text()
    assert tables(results) in (REPOSITORY / "docs/benchmarks/vllm.md").read_text()


def test_the_manual_gives_the_stored_ratios_of_every_compacted_case():
    cases = json.loads((REPOSITORY / "benchmarks/vllm/results/compacted.json").read_text())["cases"]
    manual = (REPOSITORY / "docs/benchmarks/vllm.md").read_text()
    assert cases.keys() == CASES.keys()
    for case, figure in itertools.product(cases.values(), FIGURES):
        found = (ratios(case["runs"], model)[figure] for model in ("compacted", "fp8"))
        assert " | ".join("{median:.2f}x ({least:.2f}-{most:.2f})".format(**each) for each in found) in manual


@pytest.mark.parametrize(("room", "count"), [(6, 9), (10, 5), (11, 4), (40, 3)])
def test_every_mode_runs_once_in_a_wave_that_fits(room, count):
    found = waves(modes([25, 50]), room)
    assert [mode for wave in found for mode in wave] == list(modes([25, 50]))
    assert max(len(servers_of(wave)) for wave in found) <= room
    assert max(sum(bool(launch.prefix) for _, launch in servers_of(wave)) for wave in found) == 4
    assert len(found) == count

"""Every run of the compaction benchmarks, on tiny models and made-up text. `make rehearse` runs this."""

import importlib.util
import json
import lzma
import random
import subprocess
import sys

import pytest

from tests.gaugelasso import tiny
from tests.gaugelasso.runs import ALONE


def made_up_data(folder):
    wide = {"max_position_embeddings": 128, "hidden_size": 48, "num_attention_heads": 12}
    decoder = {"num_hidden_layers": 8, "intermediate_size": 128, "head_dim": 32, "hidden_size": 64}
    tiny.saved("bert", folder / "minilm", **wide, intermediate_size=768)
    tiny.saved("llama", folder / "smollm", **decoder)
    tiny.saved("distilbert", folder / "sst2", head="ForSequenceClassification")
    tiny.saved("bert", folder / "ner", head="ForTokenClassification")
    tiny.saved("bert", folder / "reranker", head="ForSequenceClassification", num_labels=1)
    lines = tiny.sentences(1200)
    files = {"english.txt": "\n".join(lines[:1000]).encode(), "unlike.txt": "\n".join(lines[1000:]).encode()}
    for name, content in (files | {"fashion": random.Random(0).randbytes(240 * 784)}).items():
        (folder / f"{name}.xz").write_bytes(lzma.compress(content))
    return folder


@pytest.mark.timeout(1800)
def test_every_benchmark_stores_its_results_with_no_network(tmp_path):
    data, out = made_up_data(tmp_path / "data"), tmp_path / "out"

    def run(*arguments):
        line = [
            sys.executable,
            "-m",
            "benchmarks.compaction",
            f"--data={data}",
            f"--out={out}",
            "--device=cpu",
        ]
        subprocess.run([*line, *arguments], env=ALONE | {"HF_HUB_OFFLINE": "1"}, check=True)

    run("smollm", "minilm", "classifiers", "speedup", "latency", "--scale=0.002")
    run(
        "core", "--scale=0.0003", "--only", "division.budget", "*seed0"
    )  # These make their own, larger models.
    if importlib.util.find_spec("vllm"):
        run("vllm", "--scale=0.002")
    runs = {path.stem: json.loads(path.read_text())["runs"] for path in out.glob("*.json")}
    for share in (0.9, 0.8, 0.6):
        assert runs["smollm"][f"gaugelasso-{share}"]["fma_kept"] <= share
        assert share <= runs["smollm"][f"layers-{share}"]["fma_kept"] < share + 1 / 8
        for peer in ("torch-pruning", "torch-pruning-heads"):
            assert runs["smollm"][f"{peer}-{share}"]["fma_kept"] == pytest.approx(share, abs=0.02)
    steps = {name: run["steps"] for name, run in runs["smollm"].items() if "steps" in run}
    assert steps == {name: 8 if "longer" in name else 2 for name in steps}
    assert runs["smollm"]["one-cut"]["fma_kept"] <= 0.8
    assert runs["smollm"]["stock"]["int8"]["perplexity_ratio"] > 0
    assert runs["minilm"]["int8"]["cosine"] > runs["minilm"]["gaugelasso"]["int8"]["cosine"]
    assert runs["classifiers"]["reranker-int8"]["rank_correlation"] > 0.9
    designs = [runs["autoencoder"]["seed0"][name] for name in ("deep", "wide", "from_large_from_scratch")]
    assert all(0.97 < design["fma"] / runs["autoencoder"]["seed0"]["first"]["fma"] <= 1 for design in designs)
    second = runs["autoencoder"]["seed0"]["second"]
    assert 0 < abs(second["loss_in_int8"] - second["loss"]) < 0.01 * second["loss"]

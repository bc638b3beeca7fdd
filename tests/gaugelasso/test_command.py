import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

from gaugelasso import Job, Schedule, compact, load
from gaugelasso.errors import DivergedError
from gaugelasso.export import writer as export
from gaugelasso.export.folder import Folder
from tests.gaugelasso import tiny
from tests.gaugelasso.runs import ALONE, TWO_RANKS, arguments, contents, report_in


@pytest.mark.usefixtures("quick_report")
@pytest.mark.parametrize("kind", ["native", "stock"])
@pytest.mark.parametrize(
    "family", ["llama", "llama-biased", "mistral", "qwen2", "qwen3", "gpt2", "bert", "roberta", "mpnet"]
)
def test_each_family_is_compacted_into_an_export_that_opens(command, tmp_path, out, family, kind):
    model = tiny.saved(family, tmp_path / "model", torch.bfloat16 if family == "qwen3" else torch.float32)
    code, said = command(model, "--export", kind, "--target-fma", 0.75)
    assert code == 0, said
    auto = transformers.AutoModel if family in tiny.ENCODERS else transformers.AutoModelForCausalLM
    opened, report = load(out) if kind == "native" else auto.from_pretrained(out), report_in(out)
    assert sum(p.numel() for p in opened.parameters()) == report["after"]["parameters"]
    assert report["after"]["parameters"] < report["before"]["parameters"]
    assert 0.45 < report["fma_kept"] <= 0.75
    # transformers gives Qwen2 its own kind of tokenizer, which finds none of these words.
    assert transformers.AutoTokenizer.from_pretrained(out).encode("w0 w1") == (
        [0, 2] if family == "qwen2" else [0, 4, 5, 2]
    )


@pytest.mark.usefixtures("quick_report")
def test_a_terminal_gets_a_bar_in_place_of_log_lines(command, llama, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    code, said = command(llama)
    assert (code, "━" in said, "20/20" in said, "step 20/20" in said) == (0, True, True, False)


def test_the_report_gives_the_figures_and_a_repeated_command_changes_nothing(command, llama, out):
    original = contents(llama)
    code, said = command(llama)
    report, written = report_in(out), contents(out)
    assert (code, report["status"]) == (0, "ok")
    assert "step 20/20" in said
    assert report["settings"]["learning_rate"] == pytest.approx(2e-4 * (4 * 34 / 4096) ** 0.5)
    assert f"{report['after']['perplexity']:.4f}" in said
    assert report["after"]["fma"] == load(out).spec.fma(34)
    assert min(report["before"]["latency_ms"], report["after"]["latency_ms"]) > 0
    assert (report["after"]["graph_latency_ms"], "CUDA graph" in said) == (None, False)
    assert set(report["axes"]) == {"ffn", "qk", "vo", "heads", "residual"}
    assert written[out / "generation_config.json"] == original[Path(llama, "generation_config.json")]
    assert written[out / "report.png"].startswith(b"\x89PNG")
    assert command(llama)[0] == 0
    assert command(llama, "--seed", 1)[0] == 7
    assert (contents(out), contents(llama)) == (written, original)


@pytest.mark.usefixtures("quick_report")
def test_a_missed_gate_keeps_the_model_aside_and_a_looser_gate_accepts_it_without_training(
    command, tmp_path, out
):
    bert = tiny.saved("bert", tmp_path / "model")
    code, said = command(bert, "--max-loss-increase", 1e-6)
    assert (code, report_in(out)["status"]) == (3, "quality")
    assert "quality gate was missed" in said
    assert not (out / "model.safetensors").exists()
    rejected = (out / "rejected/model.safetensors").read_bytes()
    assert command(bert, "--max-loss-increase", 1)[0] == 0
    assert report_in(out)["training"]["resumed_at_step"] == 20
    assert (out / "model.safetensors").read_bytes() == rejected


@pytest.mark.usefixtures("quick_report")
def test_a_budget_missed_for_the_sake_of_the_loss_target_has_its_own_exit_code(command, llama, out):
    code, said = command(llama, "--target-fma", 0.1, "--target-loss", 0.01)
    assert (code, report_in(out)["status"]) == (4, "budget")
    assert "budget was missed" in said


@pytest.mark.parametrize(
    ("options", "expected", "message"),
    [
        (["--target-fma", 50], 2, "share to keep"),
        (["--target-fma", "nan"], 2, "share to keep"),
        (["--axes", "depth"], 2, "not depth"),
        (["--context", 99], 2, "34 positions"),
        (["--device", "cuda:99"], 2, "no GPU"),
        (["--text-field", "body"], 2, "no field 'body'"),
        (["--data", "absent.txt"], 2, "cannot read the data file"),
        (["--data", os.devnull], 2, "is empty"),
        (["--target-fma", 0.001], 4, "out of reach"),
        (["--learning-rate", 1e38], 5, "stopped being finite"),
        (["--target-loss", 1e-12, "--steps", 200], 6, "below the training noise"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_input_alone(
    command, llama, out, options, expected, message
):
    original = contents(llama)
    code, said = command(llama, *options)
    assert (code, message in said) == (expected, True), said
    assert contents(llama) == original
    assert not (out / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' RoPE"),
        ({"num_hidden_layers": 3}, "lacks 9 weights"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(command, llama, change, message):
    path = Path(llama, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    code, said = command(llama)
    assert (code, message in said) == (2, True), said


def test_a_folder_in_use_is_left_alone(command, llama, out):
    original = contents(llama)
    assert command(llama, "--out", llama)[0] == 7
    assert contents(llama) == original
    with Folder(out).locked():
        code, said = command(llama)
    assert (code, "still running" in said) == (7, True)


def test_an_export_that_computes_something_else_is_not_published(command, llama, out, monkeypatch):
    def wrong(model, source):
        stock = convert(model, source)
        stock.config.rms_norm_eps = 1.0
        return stock

    convert = export.to_transformers
    monkeypatch.setattr(export, "to_transformers", wrong)
    code, said = command(llama, "--export", "stock")
    assert (code, "differs from the trained model" in said) == (8, True)
    assert not (out / "config.json").exists()


@pytest.mark.usefixtures("quick_report")
def test_the_last_checkpoint_survives_divergence_bad_data_and_other_settings(
    command, llama, text, out, monkeypatch
):
    def poison(progress):
        if progress.step == 6:
            saved.append(Folder(out).checkpoint.read_bytes())
            patch.setattr(torch.nn.functional, "kl_div", lambda got, *_, **__: got.sum() * torch.nan)

    saved = []
    with monkeypatch.context() as patch, pytest.raises(DivergedError):
        compact(
            Job(model=llama, data=text, out=out, steps=20, batch_size=4, device="cpu", checkpoint_seconds=0),
            poison,
        )
    assert [command(llama, *options)[0] for options in (["--data", os.devnull], ["--steps", 30])] == [2, 7]
    assert [Folder(out).checkpoint.read_bytes()] == saved
    assert command(llama)[0] == 0
    assert report_in(out)["training"]["resumed_at_step"] == 6


@pytest.mark.usefixtures("quick_report")
def test_a_killed_run_resumes_to_the_same_model(command, llama, text, out, tmp_path):
    line = [
        sys.executable,
        "-m",
        "gaugelasso",
        *arguments(llama, text, out, steps=300),
        "--checkpoint-seconds=0",
    ]
    with subprocess.Popen(line, env=ALONE) as process:
        while process.poll() is None and not Folder(out).checkpoint.exists():
            time.sleep(0.01)
        process.kill()
    assert command(llama, "--steps", 300)[0] == 0
    assert report_in(out)["training"]["resumed_at_step"] > 0
    assert command(llama, "--steps", 300, "--out", tmp_path / "whole")[0] == 0
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.usefixtures("quick_report")
def test_two_ranks_train_as_one_process_does_with_twice_the_batch(command, llama, text, out, tmp_path):
    line = [*TWO_RANKS, "-m", "gaugelasso", *arguments(llama, text, tmp_path / "two")]
    subprocess.run([*line, "--context=16"], env=ALONE, check=True)
    assert command(llama, "--batch-size", 8, "--context", 16)[0] == 0
    one, two = report_in(out), report_in(tmp_path / "two")
    assert two["training"]["ranks"] == 2
    assert two["after"]["widths"] == one["after"]["widths"]
    assert two["history"][-1]["loss"] == pytest.approx(one["history"][-1]["loss"], rel=0.02)


@pytest.mark.parametrize("form", ["native", "stock"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "bert"])
def test_pressure_in_stages_ends_within_the_budget(
    tmp_path, text, out, quick_report, monkeypatch, family, form
):
    monkeypatch.setattr(Schedule, "stages", 3)
    model = tiny.saved(family, tmp_path / "model")
    settings = {"target_fma": 0.7, "steps": 30, "batch_size": 4, "multiple": 2, "device": "cpu"}
    report = compact(Job(model=model, data=text, out=out, export=form, **settings))
    assert 0.5 < report["fma_kept"] <= 0.7
    assert len({entry["fma"] for entry in report["history"]}) >= 3

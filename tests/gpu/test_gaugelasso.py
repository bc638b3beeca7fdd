import json

import pytest
import torch

from gaugelasso import GaugeLasso, Job, Schedule, Target, Transformer, compact, from_transformers, train
from gaugelasso.data.rows import encoder_rows, swapped
from gaugelasso.method.adam import FlatAdam, FusedAdam
from gaugelasso.method.training import mixed_precision
from gaugelasso.report.measures import as_graph
from tests.gaugelasso import tiny
from tests.gaugelasso.divergence_checks import *  # noqa: F403
from tests.gaugelasso.test_generated import written

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SCHEDULE = Schedule(learn_steps=300, pressure_steps=1000, recover_steps=300, learning_rate=5e-3)


@pytest.mark.parametrize("mode", ["plain", "implicit", "coupled"])
def test_the_triton_kernels_agree_with_pytorch(mode):
    results = []
    for kind in (FlatAdam, FusedAdam):
        torch.manual_seed(0)
        shapes = {"wide": (37, 301), "bias": (133,), "thin": (70, 3)}
        parameters = {name: torch.nn.Parameter(torch.randn(s, device="cuda")) for name, s in shapes.items()}
        adam = kind(parameters, paces={"bias": 0.3})
        adam.learning_rate.fill_(0.01)
        by_line = 0.5 + torch.rand(adam.lines, device="cuda")
        for size in (1, 1e-3, 1):
            adam.gather([size * torch.randn(shape, device="cuda") for shape in shapes.values()])
            adam.step(None if mode == "plain" else 0.01 * by_line, coupled=mode == "coupled", decay=0.1)
        adam.rescale(by_line)
        results.append(
            [
                adam.weights,
                adam.first,
                adam.second,
                adam.line_sums(adam.weights),
                adam.line_sums(adam.weights, by_line),
            ]
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6)


def test_graphs_train_and_compact_exactly_and_wait_for_the_host_only_at_inspections():
    torch.manual_seed(0)
    lasso = GaugeLasso(Transformer(tiny.spec()).cuda(), Target(context=2, fma=0.25), SCHEDULE)
    pool = torch.stack([tiny.sums(step) for step in range(50)]).cuda()

    def batches(step):
        between = 2 < step % SCHEDULE.interval < SCHEDULE.interval - 1
        torch.cuda.set_sync_debug_mode("error" if between else "default")
        return pool[step % len(pool)]

    try:
        list(train(lasso, tiny.sum_loss, batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    pairs = torch.cartesian_prod(torch.arange(7), torch.arange(7)).cuda()
    assert torch.equal(lasso.model(pairs)[:, 1].argmax(-1), pairs.sum(1) % 7)
    assert lasso.fma <= 0.25 * lasso.state.start_fma


@pytest.mark.parametrize("family", ["llama", "mistral", "bert"])
def test_odd_widths_give_the_cpus_outputs_in_bf16(family):
    lasso = GaugeLasso(from_transformers(tiny.pretrained(family)), Target(context=12), SCHEDULE)
    lasso.cut({axis.id: list(range(1, axis.size)) for axis in lasso.penalty.axes if axis.id.kind != "heads"})
    wanted = lasso.model(tiny.tokens())
    with mixed_precision(torch.device("cuda")):
        got = lasso.model.cuda()(tiny.tokens().cuda()).float().cpu()
    assert (got - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gpt2"])
def test_replayed_steps_draw_each_token_from_what_the_model_predicts_there(monkeypatch, family):
    model = from_transformers(tiny.pretrained(family)).cuda()
    rows, drawn_from = written(model, monkeypatch)
    wanted = model(rows.long())[:, :-1].softmax(-1)
    assert (drawn_from - wanted).norm() < 0.2 * (drawn_from - wanted.roll(1, 1)).norm()


def test_a_timed_graph_computes_the_pass_without_calling_it_again():
    model, tokens, outputs = from_transformers(tiny.pretrained("bert")).cuda(), tiny.tokens().cuda(), []
    replay = as_graph(lambda batch: outputs.append(model(batch)), tokens)
    wanted, captured = outputs
    captured.zero_()
    replay()
    assert len(outputs) == 2
    torch.testing.assert_close(captured, wanted)


@pytest.mark.parametrize(("family", "export"), [("llama", "native"), ("qwen3", "stock"), ("bert", "native")])
def test_the_whole_job_runs_on_the_gpu(tmp_path, family, export):
    text = tmp_path / "text.jsonl"
    text.write_text("\n".join(json.dumps(line) for line in tiny.sentences()))
    model = tiny.saved(family, tmp_path / "model")
    report = compact(
        Job(model=model, data=text, out=tmp_path / "out", steps=200, export=export, target_fma=0.7)
    )
    assert report["measured_on"]["device"] == torch.cuda.get_device_name()
    assert report["fma_kept"] <= 0.7
    assert min(report[side]["graph_latency_ms"] for side in ("before", "after")) > 0
    recovery = [entry["loss"] for entry in report["history"] if entry["phase"] == "recover"]
    assert recovery[-1] < recovery[0]


def test_swapping_on_the_gpu_keeps_the_tokens_and_follows_its_seed():
    rows = encoder_rows(tiny.sentences(), tiny.tokenizer(), context=32, enough=10**6, seed=0).cuda()
    first, again, other = (swapped(rows, seed, special=[0]) for seed in (1, 1, 2))
    assert (torch.equal(first, again), torch.equal(first, other)) == (True, False)
    assert torch.equal(first.flatten().sort().values, rows.flatten().sort().values)

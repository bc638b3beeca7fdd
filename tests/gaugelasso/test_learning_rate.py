"""The default rate, and the warm-up that leads to it."""

from dataclasses import replace

import pytest
import torch

from gaugelasso import Job, compact, options
from gaugelasso.inputs import Inputs
from gaugelasso.method.distillation import distillation_loss
from gaugelasso.model.source import open_source
from tests.gaugelasso import tiny

pytestmark = pytest.mark.usefixtures("quick_report")


@pytest.mark.parametrize(
    ("layers", "width", "head", "rate"),
    [
        (3, 128, {}, 1e-3),
        (6, 384, {"head": "ForSequenceClassification", "num_labels": 1}, 1e-3),
        (12, 768, {}, 1.25e-4),
        (6, 768, {"head": "ForSequenceClassification"}, 1e-4),
        (12, 768, {"head": "ForTokenClassification"}, 5e-5),
    ],
)
def test_larger_encoders_and_classifiers_learn_more_slowly(tmp_path, text, out, layers, width, head, rate):
    source = open_source(tiny.saved("bert", tmp_path / "model", **head))
    source.model.config.update({"num_hidden_layers": layers, "hidden_size": width})
    job = Job(model="", data=text, out=out, context=32, batch_size=256)
    assert options.with_defaults(job, source, torch.device("cpu")).learning_rate == pytest.approx(rate)


def test_a_run_that_began_under_another_default_resumes_at_its_own_rate(tmp_path, text, out, monkeypatch):
    def stop(progress):
        raise KeyboardInterrupt

    job = Job(model=tiny.saved("bert", tmp_path / "model"), data=text, out=out, steps=8, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        compact(job, stop)
    monkeypatch.setattr(options, "MINILM_SIZE", 1)
    resumed, fresh = compact(job), compact(replace(job, out=tmp_path / "fresh"))
    assert resumed["training"]["resumed_at_step"] == 1
    assert resumed["settings"]["learning_rate"] > 100 * fresh["settings"]["learning_rate"]


def test_a_reranker_has_a_gradient_to_warm_up_on(tmp_path, out):
    model = tiny.saved("bert", tmp_path / "model", head="ForSequenceClassification", num_labels=1)
    (tmp_path / "pairs.tsv").write_text(
        "text\ttext_pair\n" + "".join(f"{s}\t{s}\n" for s in tiny.sentences())
    )
    inputs = Inputs(Job(model=model, data=tmp_path / "pairs.tsv", out=out), torch.device("cpu"))
    student = inputs.student(*options.plan(inputs.job, inputs.source)).model
    loss = distillation_loss(inputs.teacher)(student, inputs.batches(0))
    loss.backward()
    assert loss < 1e-4
    assert student.blocks[0].ffn.down.weight.grad.norm() > 0

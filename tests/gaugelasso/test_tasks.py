"""Classifiers, rerankers and models of images."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from gaugelasso import Job, from_transformers, load, to_transformers
from gaugelasso.data.rows import encoder_rows
from gaugelasso.inputs import Inputs
from gaugelasso.method.distillation import distillation_loss, distillation_sensitivity
from gaugelasso.model.spec import Classifier
from gaugelasso.report.gate import missed_gate
from gaugelasso.report.labels import compare_labels, compare_scores
from tests.gaugelasso import tiny
from tests.gaugelasso.runs import report_in

pytestmark = pytest.mark.usefixtures("quick_report")
SEQUENCE, TOKEN, IMAGE = "ForSequenceClassification", "ForTokenClassification", "ForImageClassification"
PAIRS = list(zip(tiny.sentences(120), reversed(tiny.sentences(120)), strict=True))


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        *((family, head, {}) for family in tiny.ENCODERS for head in (SEQUENCE, TOKEN)),
        ("modernbert", SEQUENCE, {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}),
    ],
)
def test_a_classifier_gives_transformers_logits_and_converts_back(family, head, changes):
    source, tokens = tiny.pretrained(family, head, num_labels=3, **changes), tiny.tokens()
    mask = torch.arange(12) < torch.tensor([[12], [9], [3]])
    model, wanted = from_transformers(source), source(tokens, attention_mask=mask).logits
    used = mask if head == TOKEN else slice(None)
    close(model(tokens, mask)[used], wanted[used])
    close(to_transformers(model, source)(tokens, attention_mask=mask).logits, wanted)


def test_mpnet_agrees_at_every_distance():
    source, tokens = tiny.pretrained("mpnet", max_position_embeddings=202), tiny.tokens(1, 200)
    close(from_transformers(source)(tokens), source(tokens)[0])


@pytest.mark.parametrize("head", ["Model", IMAGE])
def test_vit_gives_transformers_outputs_and_converts_back(head):
    source, pixels = tiny.pretrained("vit", head), torch.randn(2, 3, 12, 12)
    model = from_transformers(source)
    close(model(pixels), source(pixels)[0])
    close(to_transformers(model, source)(pixels)[0], source(pixels)[0])


@pytest.mark.parametrize(
    ("head", "changes"),
    [
        (SEQUENCE, {"num_labels": 3}),
        (SEQUENCE, {"num_labels": 1}),
        (SEQUENCE, {"num_labels": 3, "problem_type": "multi_label_classification"}),
        (TOKEN, {"num_labels": 3}),
    ],
)
def test_the_sensitivity_predicts_the_loss_of_a_small_change(monkeypatch, head, changes):
    monkeypatch.setattr("gaugelasso.method.distillation.TOKEN_WEIGHT", 0)
    teacher, student = (from_transformers(tiny.pretrained("bert", head, **changes)) for _ in range(2))
    rows = encoder_rows(tiny.sentences(6), tiny.tokenizer(), context=32, enough=10**6, seed=0)
    draw, weight = distillation_sensitivity(lambda step: rows), student.blocks[1].ffn.down.weight
    slopes = [(torch.autograd.grad(draw(student, seed), weight)[0] * weight).sum() for seed in range(100)]
    weight.data *= 1.05
    predicted = torch.stack(slopes).square().mean().item() * 0.05**2
    assert distillation_loss(teacher)(student, rows).item() == pytest.approx(predicted, rel=0.35)


def test_a_classifier_that_always_gives_the_common_label_has_no_agreement():
    wanted = torch.tensor([[4.0, 0]] * 97 + [[0, 4]] * 3).double()
    found = compare_labels(wanted[:1].expand(100, 2), wanted, Classifier(labels=2, reads="cls"), "ab", str)
    assert (found.after["labels_kept"], found.after["agreement"], found.after["loss"] >= 1) == (0.97, 0, True)
    assert (
        found.examples()["worst"][0].items() >= {"input": "97", "before": "b 0.98", "after": "a 0.98"}.items()
    )


def test_data_with_only_one_label_cannot_pass_a_gate():
    logits = torch.tensor([[4.0, 0], [3, 0]]).double()
    found = compare_labels(logits, logits, Classifier(labels=2, reads="cls"), "ab", str)
    report = {"loss_increase": 0, "after": found.after, "evaluation": {"doubt": found.doubt}}
    assert "cannot tell" in str(missed_gate(report, None, 0.5, ""))
    assert missed_gate(report, None, None, "") is None


def test_labels_that_are_not_exclusive_must_all_match():
    wanted, head = (
        torch.tensor([[2.0, 1], [-1, -2]]).double(),
        Classifier(labels=2, reads="cls", exclusive=False),
    )
    got = torch.tensor([[2.0, -1], [-2, -1]]).double()
    worst = compare_labels(got, wanted, head, "ab", str).examples()["worst"][0]
    assert (worst["before"], worst["after"]) == ("a 0.88, b 0.73", "a 0.88")
    assert compare_labels(got, wanted, head, "ab", str).after["labels_kept"] == 0.5


@pytest.mark.parametrize(
    ("got", "spearman"), [([1, 10, 100, 101], 1), ([2, 1, 3, 4], 0.8), ([1, 1, 2, 2], 0.8**0.5), ([5] * 4, 0)]
)
def test_scores_are_compared_by_rank(got, spearman):
    found = compare_scores(torch.tensor(got).double(), torch.arange(4).double(), str)
    assert found.after["agreement"] == pytest.approx(spearman)


@pytest.mark.parametrize("kind", ["native", "stock"])
def test_a_reranker_is_judged_on_its_pairs_as_transformers_scores_them(command, tmp_path, out, kind):
    model = tiny.saved("bert", tmp_path / "model", head=SEQUENCE, num_labels=1)
    tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"]).save_pretrained(model)
    for name, pairs in {"train": PAIRS[:90], "eval": PAIRS[90:]}.items():
        (tmp_path / f"{name}.tsv").write_text("\n".join(map("\t".join, [("query", "passage"), *pairs])))
    options = ["--data", tmp_path / "train.tsv", "--eval-data", tmp_path / "eval.tsv", "--text-field=query"]
    code, said = command(model, *options)
    assert (code, "with --pair-field" in said) == (2, True)
    code, said = command(model, *options, "--pair-field=passage", "--export", kind, "--target-fma", 0.8)
    assert (code, "rank correlation" in said) == (0, True), said
    batch = transformers.AutoTokenizer.from_pretrained(out)(PAIRS[90:], padding=True, return_tensors="pt")
    assert batch["token_type_ids"].any()
    auto = transformers.AutoModelForSequenceClassification
    wanted = auto.from_pretrained(model)(**batch).logits
    if kind == "stock":
        got = auto.from_pretrained(out)(**batch).logits
    else:
        got = load(out)(batch["input_ids"], batch["attention_mask"], types=batch["token_type_ids"])
    loss = (got - wanted).square().mean() / wanted.var(correction=0)
    assert report_in(out)["after"]["loss"] == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        ("distilbert", SEQUENCE, {}),
        ("modernbert", SEQUENCE, {"classifier_pooling": "mean"}),
        ("bert", TOKEN, {}),
    ],
)
def test_a_classifiers_report_counts_the_labels_that_it_keeps(command, tmp_path, out, family, head, changes):
    model = tiny.saved(family, tmp_path / "model", head=head, num_labels=5, **changes)
    texts = [f"w1 {sentence} w2" for sentence in tiny.sentences(40)]
    (tmp_path / "eval.txt").write_text("\n".join(texts))
    code, said = command(model, "--eval-data", tmp_path / "eval.txt")
    assert code == 0, said
    batch = tiny.tokenizer()(texts, padding=True, return_tensors="pt")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    wanted = (
        getattr(transformers, f"AutoModel{head}").from_pretrained(model)(tokens, attention_mask=mask).logits
    )
    got = load(out)(tokens, mask)
    if head == TOKEN:
        got, wanted = got[tokens > 3], wanted[tokens > 3]
    old, new, after = wanted.log_softmax(-1), got.log_softmax(-1), report_in(out)["after"]
    lost, known = ((old.exp() * (old - other)).sum() for other in (new, old.exp().mean(0).log()))
    assert after["labels_kept"] == pytest.approx((old.argmax(-1) == new.argmax(-1)).double().mean().item())
    assert after["loss"] == pytest.approx((lost / known).item(), rel=1e-2)
    assert json.loads((out / "gaugelasso.json").read_text())["version"] == 2


@pytest.mark.parametrize(("head", "kind"), [(IMAGE, "stock"), ("Model", "native")])
def test_a_model_of_images_is_compacted_on_a_folder_of_them(command, tmp_path, out, head, kind):
    model, folder, rng = tmp_path / "model", tmp_path / "images", np.random.default_rng(0)
    tiny.pretrained("vit", head).save_pretrained(model)
    (model / "preprocessor_config.json").write_text('{"size": 12}')
    folder.mkdir()
    for number in range(60):
        Image.fromarray(rng.integers(256, size=(9, 14, 3), dtype=np.uint8)).save(folder / f"{number}.PNG")
    code, said = command(str(model), "--data", folder, "--export", kind, "--target-fma", 0.8)
    assert (code, "3 images held out" in said) == (0, True), said
    assert report_in(out)["worst"][0]["input"].startswith(str(folder))
    assert (report_in(out)["fma_kept"] <= 0.8, (out / "preprocessor_config.json").exists()) == (True, True)
    (folder / "torn.jpg").write_text("not an image")
    code, said = command(str(model), "--data", folder, "--dry-run")
    assert (code, "torn.jpg" in said) == (2, True)


def test_a_model_that_release_0_1_knew_is_still_stored_as_version_1():
    stored = from_transformers(tiny.pretrained("bert")).spec.stored()
    sample = json.loads((Path(__file__).parent / "version1/gaugelasso.json").read_text())
    assert (stored["version"], stored["spec"].keys()) == (1, sample["spec"].keys())


@pytest.mark.parametrize(
    ("head", "records", "settings", "swaps"),
    [
        (SEQUENCE, {}, {}, True),
        (SEQUENCE, {}, {"target_loss": 0.1}, False),
        (SEQUENCE, {"text_pair": "w1 w2"}, {}, False),
        (TOKEN, {}, {}, False),
        ("Model", {}, {}, False),
    ],
)
def test_only_a_labeller_of_single_texts_sees_new_ones_when_the_data_repeats(
    tmp_path, head, records, settings, swaps
):
    data = tmp_path / "text.jsonl"
    data.write_text("\n".join(json.dumps({"text": text} | records) for text in tiny.sentences(100)))
    model = tiny.saved("bert", tmp_path / "model", head=head)
    job = Job(model=model, data=data, out=tmp_path / "out", batch_size=1000, **settings)
    batches = Inputs(job, torch.device("cpu")).batches
    assert (sorted(batches(0).tolist()) != sorted(batches(1).tolist())) == swaps

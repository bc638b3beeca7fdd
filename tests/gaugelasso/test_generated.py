"""Text that the model writes itself."""

from dataclasses import replace

import pytest
import torch

from gaugelasso import Job, compact, from_transformers
from gaugelasso.data import generated
from gaugelasso.errors import InputError
from gaugelasso.inputs import Inputs
from gaugelasso.rehearsal import rehearse
from tests.gaugelasso import tiny

pytestmark = pytest.mark.usefixtures("quick_report")


def written(model, monkeypatch):
    """Rows, and the chances from which each token after the first was drawn."""
    chances, draw = [], torch.multinomial
    monkeypatch.setattr(
        torch, "multinomial", lambda p, *a, **k: chances.append(p.clone()) or draw(p, *a, **k)
    )
    monkeypatch.setattr(generated, "KEYS_AT_A_TIME", 5)
    rows = generated.generated_rows(model, tiny.tokenizer(), count=6, context=12, seed=0)
    return rows, torch.stack(chances, 1)


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gpt2"])
def test_each_token_is_drawn_from_what_the_model_predicts_there(monkeypatch, family):
    model = from_transformers(tiny.pretrained(family))
    rows, drawn_from = written(model, monkeypatch)
    torch.testing.assert_close(drawn_from, model(rows.long())[:, :-1].softmax(-1))
    assert rows[::2, 0].tolist() == [0, 0, 0]
    assert len(rows.unique(dim=0)) == 6


@pytest.mark.parametrize("share", [0.25, 0.9])
def test_the_share_is_met_and_the_users_text_alone_is_judged_on(llama, text, out, tmp_path, share):
    job, cpu = Job(model=llama, data=text, out=out, steps=50, batch_size=4), torch.device("cpu")
    plain, mixed = Inputs(job, cpu), Inputs(replace(job, generated=share), cpu, tmp_path / "rows")
    given = {tuple(row) for row in plain._split[0].tolist()}
    own = [tuple(row) not in given for row in mixed._split[0].tolist()]
    assert sum(own) / len(own) == pytest.approx(share, abs=0.01)
    assert torch.equal(mixed.held_out, plain.held_out)


def test_a_language_model_is_compacted_with_no_data_and_resumes_on_the_same_text(llama, out, monkeypatch):
    def stop(progress):
        raise KeyboardInterrupt

    job = Job(model=llama, out=out, steps=8, batch_size=4, device="cpu", target_fma=0.8, min_agreement=0)
    assert rehearse(job)["rows"] == 32
    with pytest.raises(KeyboardInterrupt):
        compact(job, stop)
    monkeypatch.delattr(generated, "generated_rows")
    report = compact(job)
    assert report["training"]["resumed_at_step"] == 1
    assert (report["settings"]["generated"], report["data"]["files"]) == (1, 0)
    assert report["fma_kept"] <= 0.8
    assert any("text that the original wrote" in warning for warning in report["warnings"])


def test_only_a_language_model_writes_its_own_text(tmp_path, text, out):
    bert = tiny.saved("bert", tmp_path / "model")
    for options, message in (
        ({}, "give --data"),
        ({"data": text, "generated": 0.5}, "only a language model"),
        ({"generated": 0.5}, "all of the text must be generated"),
        ({"data": text, "generated": 50}, "a share from 0 to 1"),
    ):
        with pytest.raises(InputError, match=message):
            compact(Job(model=bert, out=out, device="cpu", **options))

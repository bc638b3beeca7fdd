"""A text encoder's vocabulary table learns once the pressure is over."""

import pytest
import torch

from gaugelasso import GaugeLasso, Job, Schedule, Target, compact, from_transformers, load, train
from gaugelasso.errors import InputError
from gaugelasso.method.checkpoint import load_checkpoint, save_checkpoint
from gaugelasso.model.source import open_source
from tests.gaugelasso import tiny

SEEN = 10


def lasso_at(pace, fma=0.7, recover_steps=6):
    schedule = Schedule(
        learn_steps=2, pressure_steps=4, recover_steps=recover_steps, learning_rate=1e-3, vocabulary_pace=pace
    )
    return GaugeLasso(from_transformers(tiny.pretrained("bert")), Target(context=12, fma=fma), schedule)


def steps_of(lasso):
    return train(
        lasso, lambda model, batch: model(batch)[..., 0].square().mean(), lambda _: tiny.tokens() % SEEN
    )


def moved(lasso):
    before = lasso.model.embedding.detach().clone()
    for progress in steps_of(lasso):
        assert progress.phase == "recover" or torch.equal(lasso.model.embedding, before)
    return lasso.model.embedding.detach() - before


@pytest.mark.parametrize("fma", [0.7, None])
def test_only_the_tokens_in_the_data_move_and_only_in_recovery(fma):
    change = moved(lasso_at(0.3, fma))
    assert change.any(1).nonzero().flatten().tolist() == (tiny.tokens() % SEEN).unique().tolist()


def test_the_pace_scales_the_tables_step_and_no_other():
    frozen, slow, fast = (lasso_at(pace, recover_steps=1) for pace in (0, 0.5, 1))
    assert not moved(frozen).any()
    torch.testing.assert_close(2 * moved(slow), moved(fast), rtol=1e-2, atol=1e-7)
    assert torch.equal(slow.model.blocks[0].ffn.up.weight, fast.model.blocks[0].ffn.up.weight)


@pytest.mark.parametrize("step", [4, 6, 8])
def test_a_resumed_run_ends_with_the_same_table(tmp_path, step):
    whole, resumed = lasso_at(0.3), lasso_at(0.3)
    for progress in steps_of(whole):
        if progress.step == step:
            save_checkpoint(whole, tmp_path / "checkpoint")
    load_checkpoint(resumed, tmp_path / "checkpoint")
    list(steps_of(resumed))
    assert torch.equal(resumed.model.embedding, whole.model.embedding)


def test_a_negative_pace_is_refused():
    with pytest.raises(InputError, match="pace"):
        lasso_at(-1)


@pytest.mark.usefixtures("quick_report")
@pytest.mark.parametrize(("family", "learns"), [("bert", True), ("llama", False)])
def test_the_command_exports_a_new_table_for_an_encoder_alone(tmp_path, text, out, family, learns):
    model = tiny.saved(family, tmp_path / "model")
    compact(Job(model=model, data=text, out=out, steps=8, target_fma=0.9, axes=("ffn",), device="cpu"))
    original = from_transformers(open_source(model).model).embedding
    assert torch.equal(load(out).embedding, original) != learns

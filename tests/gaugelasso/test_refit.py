import copy
from functools import partial

import pytest

from gaugelasso import GaugeLasso, Schedule, Target, from_transformers
from gaugelasso.data.rows import decoder_rows, encoder_rows
from gaugelasso.method.distillation import distillation_loss
from gaugelasso.method.refit import refit
from gaugelasso.model.spec import AxisId
from tests.gaugelasso import tiny
from tests.gaugelasso.runs import report_in

SCHEDULE = Schedule(learn_steps=1, pressure_steps=1, recover_steps=1, learning_rate=1e-3)


def losses(teacher, kept, sample=None):
    """After the cut, without and with the refit, on rows that it did not see."""
    pack = decoder_rows if teacher.spec.causal else encoder_rows
    rows = pack(tiny.sentences(), tiny.tokenizer(), context=32, enough=10**6, seed=0)
    for repair in (None, partial(refit, batch=rows[20:][:sample])):
        lasso = GaugeLasso(copy.deepcopy(teacher), Target(context=32), SCHEDULE, repair=repair)
        lasso.cut(kept)
        yield distillation_loss(teacher)(lasso.model, rows[:20]).item()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_unit_that_has_a_twin_is_cut_at_almost_no_cost(family):
    teacher = from_transformers(tiny.pretrained(family))
    for tensor in teacher.blocks[0].ffn.up.parameters():
        tensor.data[24:] = tensor.data[:24]
    plain, refitted = losses(teacher, {AxisId("ffn", 0): list(range(24))})
    assert refitted < 0.01 * plain


@pytest.mark.parametrize("family", ["llama", "mistral", "modernbert"])
def test_a_refit_lowers_the_loss_after_a_cut_of_every_kind(family):
    kept = {AxisId("heads", 0): [], AxisId("ffn", 0): list(range(32)), AxisId("vo", 1): list(range(6))}
    if family != "modernbert":
        kept[AxisId("residual")] = list(range(2, 32))
    plain, refitted = losses(from_transformers(tiny.pretrained(family)), kept)
    assert refitted < 0.9 * plain


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_refit_on_hardly_more_tokens_than_features_does_no_harm_elsewhere(family):
    kept = {AxisId("ffn", 0): list(range(40)), AxisId("vo", 0): list(range(6))}
    plain, refitted = losses(from_transformers(tiny.pretrained(family)), kept, sample=2)
    assert refitted < plain


@pytest.mark.usefixtures("quick_report")
def test_the_command_refits_only_when_asked(command, tmp_path, out):
    bert = tiny.saved("bert", tmp_path / "model")
    assert command(bert, "--steps", 4)[0] == 0
    assert command(bert, "--steps", 4, "--refit")[0] == 7
    assert command(bert, "--steps", 4, "--refit", "--out", tmp_path / "refit")[0] == 0
    assert report_in(tmp_path / "refit")["loss_increase"] < 0.7 * report_in(out)["loss_increase"]

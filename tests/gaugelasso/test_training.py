from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gaugelasso import (
    GaugeLasso,
    Schedule,
    Target,
    Transformer,
    load,
    load_checkpoint,
    save_checkpoint,
    train,
    verdicts,
)
from gaugelasso.errors import BudgetError, DivergedError, InputError, NoiseFloorError
from gaugelasso.method.sensitivity import removal_costs
from gaugelasso.model.spec import KINDS, AxisId
from tests.gaugelasso import tiny

SAMPLES = Path(__file__).with_name("version1")
ONE_STEP = {"learn_steps": 1, "pressure_steps": 0, "recover_steps": 0, "learning_rate": 1e-3}


def fresh(pressure_steps=600, update="implicit", focus=False, **target):
    torch.manual_seed(0)
    schedule = Schedule(
        learn_steps=300,
        pressure_steps=pressure_steps,
        recover_steps=300,
        learning_rate=5e-3,
        update=update,
        focus=focus,
    )
    return GaugeLasso(Transformer(tiny.spec()), Target(context=2, multiple=1, **target), schedule)


def exact(model):
    pairs = torch.cartesian_prod(torch.arange(7), torch.arange(7))
    return torch.equal(model(pairs)[:, 1].argmax(-1), pairs.sum(1) % 7)


@pytest.mark.parametrize("update", ["implicit", "coupled"])
def test_a_small_model_learns_compacts_and_stays_exact_in_ones_own_loop(update):
    lasso = fresh(loss=0.1, update=update)
    model, start = lasso.model, lasso.fma
    while not lasso.done:
        batch = tiny.sums(lasso.state.step)
        loss = tiny.sum_loss(model, batch)
        loss.backward()
        lasso.step(loss, probe=lambda candidate, batch=batch: tiny.sum_loss(candidate, batch))
    assert exact(model)
    assert lasso.fma < start / 4


@pytest.mark.parametrize("focus", [False, True])
def test_a_budget_is_reached_by_pressure_and_a_resumed_run_ends_with_the_same_weights(tmp_path, focus):
    whole, resumed = fresh(fma=0.15, focus=focus), fresh(fma=0.15, focus=focus)
    for progress in train(whole, tiny.sum_loss, tiny.sums):
        if whole.state.phase == "pressure" and whole.fma < progress.fma:
            save_checkpoint(whole, tmp_path / "checkpoint")
    assert exact(whole.model)
    assert 0.14 < whole.fma / whole.state.start_fma <= 0.15
    assert whole.state.forced_fma < 0.05 * whole.state.start_fma

    load_checkpoint(resumed, tmp_path / "checkpoint")
    assert whole.fma <= resumed.fma < resumed.state.start_fma
    list(train(resumed, tiny.sum_loss, tiny.sums))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("focus", [False, True])
def test_focused_pressure_leaves_the_survivors_their_size(focus):
    lasso, sizes = fresh(fma=0.5, axes=("ffn", "heads"), focus=focus), []
    for _ in train(lasso, tiny.sum_loss, tiny.sums):
        if lasso.state.phase == "pressure":
            sizes.append(max(scores.mean() for scores in lasso.scores().values()))
        elif sizes:
            break
    assert (sizes[-1] > 0.9 * sizes[0]) == focus


def test_a_channel_that_changes_nothing_costs_nothing_and_others_cost_their_squared_effect():
    torch.manual_seed(0)
    model, batch = Transformer(tiny.spec()), tiny.sums(0)
    down = model.blocks[0].ffn.down.weight
    down.data[:, 0] = 0
    lasso = GaugeLasso(model, Target(context=2, fma=0.5), Schedule(**ONE_STEP))

    def draw(model, seed):
        return tiny.sum_loss(model, batch)

    costs = removal_costs(model, lasso.penalty, draw, [0])[AxisId("ffn", 0)]
    multipliers = torch.ones(down.shape[1], requires_grad=True)
    model.blocks[0].ffn.units = lambda x, units=model.blocks[0].ffn.units: units(x) * multipliers
    (slopes,) = torch.autograd.grad(draw(model, 0), multipliers)
    assert costs[0] == 0
    torch.testing.assert_close(
        torch.tensor(costs).float() * 3 * model.spec.width, slopes**2, atol=1e-9, rtol=1e-3
    )


def test_freezing_the_vocabulary_hides_none_of_a_residual_channels_cost():
    costs = []
    for trained in (True, False):
        torch.manual_seed(0)
        model = Transformer(tiny.spec())
        model.embedding.requires_grad_(trained)
        lasso = GaugeLasso(model, Target(context=2, fma=0.5), Schedule(**ONE_STEP))
        found = removal_costs(
            model, lasso.penalty, lambda m, seed: tiny.sum_loss(m, tiny.sums(seed)), range(3)
        )
        assert model.embedding.requires_grad == trained
        costs.append(found[AxisId("residual")])
    assert costs[1] == pytest.approx(costs[0], rel=1e-3)


def test_a_recovery_that_is_shortened_to_nothing_ends_and_changes_no_weight_after_a_cut():
    schedule = Schedule(**ONE_STEP | {"recover_steps": 5})
    lasso = GaugeLasso(Transformer(tiny.spec()), Target(context=2, fma=0.5), schedule)
    steps = train(lasso, tiny.sum_loss, tiny.sums)
    next(steps)
    lasso.schedule = replace(schedule, recover_steps=0)
    lasso.cut({AxisId("ffn", 0): [0]})
    weights = lasso.adam.weights.clone()
    list(steps)
    assert lasso.done
    assert torch.equal(lasso.adam.weights, weights)


def test_a_target_below_the_training_noise_is_an_error():
    with pytest.raises(NoiseFloorError, match="below the training noise"):
        list(train(fresh(loss=1e-9), tiny.sum_loss, tiny.sums))


def test_a_loss_that_is_not_finite_stops_training_before_any_checkpoint_could_hold_it():
    lasso, seen = fresh(fma=0.5), []

    def loss(model, batch):
        return tiny.sum_loss(model, batch) * (torch.nan if lasso.state.step == 40 else 1)

    with pytest.raises(DivergedError, match="between steps 30 and 45"):
        seen.extend(progress.step for progress in train(lasso, loss, tiny.sums))
    assert seen == [15, 30]


def test_a_budget_out_of_reach_is_refused_before_training():
    with pytest.raises(BudgetError, match="out of reach"):
        fresh(fma=0.1, axes=("ffn",))


def test_axes_are_judged_by_the_share_that_they_keep():
    before = tiny.spec()
    kept = {AxisId("ffn", 0): [0], AxisId("ffn", 1): list(range(60)), AxisId("heads", 1): []}
    judged = verdicts(before, before.keeping(kept), KINDS)
    assert [judged[kind]["verdict"] for kind in ("ffn", "qk", "heads")] == [
        "over-provisioned",
        "saturated",
        "balanced",
    ]
    assert judged["ffn"]["by_layer"] == ["over-provisioned", "saturated"]


def test_a_version_1_model_still_opens_and_adds():
    assert exact(load(SAMPLES))


def test_a_version_1_checkpoint_still_resumes():
    lasso = fresh(fma=0.15)
    load_checkpoint(lasso, SAMPLES / "checkpoint")
    assert lasso.state.phase == "pressure"
    list(train(lasso, tiny.sum_loss, tiny.sums))
    assert exact(lasso.model)


def test_damaged_and_newer_files_are_refused_by_name(tmp_path):
    (tmp_path / "checkpoint").write_bytes((SAMPLES / "checkpoint").read_bytes()[:-100])
    with pytest.raises(InputError, match="not a readable checkpoint"):
        load_checkpoint(fresh(), tmp_path / "checkpoint")
    (tmp_path / "gaugelasso.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="newer"):
        load(tmp_path)

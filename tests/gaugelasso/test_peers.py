"""The benchmarks' other ways to prune end, and at the budget that they were given."""

import pytest

from benchmarks.compaction import peers, pretrained
from gaugelasso import Job
from tests.gaugelasso import tiny


@pytest.fixture
def inputs(tmp_path, text, out):
    model = tiny.saved("llama", tmp_path / "model", num_hidden_layers=4, intermediate_size=256)
    settings = {"steps": 3, "batch_size": 2, "device": "cpu", "generated": 0, "target_fma": 0.8}
    return pretrained.inputs_of(Job(model=model, data=text, out=out, **settings))


def test_torch_pruning_lands_near_the_budget(inputs):
    lasso = peers.torch_pruning(inputs, heads=False)
    assert lasso.fma / lasso.state.start_fma == pytest.approx(0.8, abs=0.02)


def test_a_cut_that_spares_every_unit_ends_its_stage(inputs, monkeypatch):
    steps = []

    def spare_all(model, axes, inputs, step, ratio):
        assert step not in steps
        steps.append(step)
        return {axis.id: list(range(axis.size)) for axis in axes}

    monkeypatch.setattr(peers, "_taylor", spare_all)
    lasso = peers.torch_pruning(inputs, heads=False)
    assert (lasso.done, lasso.fma, bool(steps)) == (True, lasso.state.start_fma, True)

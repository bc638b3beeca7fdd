"""Masked autoencoding on Fashion-MNIST: hand designs against those that compaction leads to."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.compaction import datasets
from benchmarks.compaction.harness import (
    InInt8,
    Options,
    Result,
    Tasks,
    afresh,
    describe,
    finish,
    plain,
    start,
)
from gaugelasso import GaugeLasso, Layer, Schedule, Spec, Target, Transformer, verdicts
from gaugelasso.data.rows import Batches
from gaugelasso.model.spec import KINDS

PATCHES, PIXELS, MASKED, BATCH = 49, 16, 37, 128
STEPS, LEARNING_RATE = 2500, 3e-3
GROWTH = {"saturated": 1.5, "balanced": 1.0, "over-provisioned": 0.5}

# A vision transformer's usual proportions. It sees all 49 positions, the masked ones as a flag alone.
FIRST = Spec(
    inputs=PIXELS + 1,
    outputs=PIXELS,
    width=64,
    layers=(Layer(heads=4, qk=16, vo=16, ffn=256),) * 4,
    softmax_scale=16**-0.5,
    positions=PATCHES,
    causal=False,
    vector_inputs=True,
    gated=False,
    activation="gelu",
)


def _uniform(layers: int, width: int, heads: int, ffn: int) -> Spec:
    return replace(FIRST, width=width, layers=(replace(FIRST.layers[0], heads=heads, ffn=ffn),) * layers)


OTHER_HAND = {"deep": _uniform(6, 56, 4, 144), "wide": _uniform(4, 80, 5, 136)}
LARGE = _uniform(6, 80, 5, 136)
"""Half as large again as the hand designs. Chosen on seed 3, and on images that no result is judged on."""


def redesign(spec: Spec, judged: Result) -> Spec:
    """Grows the saturated axes and halves the over-provisioned, then spends what is left on the FFN."""

    def scaled(kind: str, size: int, multiple: int) -> int:
        return max(1, round(size * GROWTH[judged[kind]["verdict"]] / multiple)) * multiple

    old, budget = spec.layers[0], spec.fma(PATCHES)
    layer = Layer(
        heads=scaled("heads", old.heads, 1), qk=scaled("qk", old.qk, 8), vo=scaled("vo", old.vo, 8), ffn=0
    )
    for width in range(scaled("residual", spec.width, 8), 0, -8):
        bare = replace(spec, width=width, layers=(layer,) * len(spec.layers))
        units = int((budget - bare.fma(PATCHES)) / (2 * width * len(spec.layers))) // 8 * 8
        if units >= scaled("ffn", old.ffn, 8) / 2:
            return afresh(replace(bare, layers=(replace(layer, ffn=units),) * len(spec.layers)))
    raise ValueError("no width fits the budget")


def _patches(images: Tensor) -> Tensor:
    return images.view(-1, 7, 4, 7, 4).transpose(2, 3).reshape(-1, PATCHES, PIXELS)


def _with_mask(patches: Tensor, generator: torch.Generator) -> Tensor:
    order = torch.rand(patches.shape[:2], generator=generator, device=patches.device).argsort(1)
    return torch.cat([patches, (order < MASKED).float()[..., None]], -1)


def loss(model: Transformer, batch: Tensor) -> Tensor:
    """The mean squared error on masked patches, in units of the pixels' variance."""
    pixels, masked = batch.split([PIXELS, 1], -1)
    guess = model(torch.cat([pixels * (1 - masked), masked], -1))
    return ((guess.float() - pixels).square() * masked).mean() * PATCHES / MASKED


def designs(options: Options, seed: int) -> Result:
    training, held_out = (
        torch.from_numpy(images).to(options.device) for images in datasets.fashion(options.data)
    )
    mean, spread = training.mean(), training.std()
    rows, generator = (
        Batches(_patches((training - mean) / spread), options.rows(BATCH), seed),
        torch.Generator(options.device),
    )
    held_out = _with_mask(_patches((held_out - mean) / spread), generator.manual_seed(0))
    steps = options.steps(STEPS)

    def trained(
        spec: Spec, fma: float | None = None, shares: tuple[float, float] = (0.25, 0.5)
    ) -> tuple[GaugeLasso, Result]:
        """`shares` of the steps go to learning and to pressure."""
        schedule = plain(steps, LEARNING_RATE)
        if fma:
            learn, pressure = options.steps(STEPS * shares[0]), int(steps * shares[1])
            schedule = Schedule(
                learn_steps=learn,
                pressure_steps=pressure,
                recover_steps=steps - learn - pressure,
                learning_rate=LEARNING_RATE,
            )
        lasso = start(spec, Target(context=PATCHES, fma=fma), schedule, seed=seed, device=options.device)
        generator.manual_seed(seed + 1)
        finish(lasso, loss, lambda step: _with_mask(rows(step), generator))
        with torch.no_grad():
            with InInt8():
                rounded = float(loss(lasso.model, held_out))
            return lasso, describe(lasso, loss=float(loss(lasso.model, held_out)), loss_in_int8=rounded)

    lasso, compacted = trained(FIRST, fma=0.5)
    judged = verdicts(FIRST, lasso.model.spec, KINDS)
    found, from_large = trained(LARGE, FIRST.fma(PATCHES) / LARGE.fma(PATCHES), shares=(0.1, 0.3))
    return {
        "verdicts": judged,
        "compacted": compacted,
        "first": trained(FIRST)[1],
        "second": trained(redesign(FIRST, judged))[1],
        "compacted_from_scratch": trained(afresh(lasso.model.spec))[1],
        **{name: trained(spec)[1] for name, spec in OTHER_HAND.items()},
        "from_large": from_large,
        "from_large_from_scratch": trained(afresh(found.model.spec))[1],
    }


def tasks(options: Options) -> Tasks:
    return {f"seed{seed}": partial(designs, options, seed) for seed in range(3)}

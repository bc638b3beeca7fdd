"""What pressure adds to a training step, and how steps speed up as the model shrinks."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.compaction import division, minilm, pretrained
from benchmarks.compaction.harness import Options, Result, keep
from gaugelasso import GaugeLasso, Schedule, Target, Transformer, train
from gaugelasso.method.distillation import distillation_loss
from gaugelasso.method.training import Loss, mixed_precision
from gaugelasso.replay import Replayed


def _plain_ms(model: Transformer, loss: Loss, batches: Callable[[int], Tensor], steps: int) -> float:
    """PyTorch's fused Adam with clipping, under the same autocast and CUDA graph."""
    device, parameters = model.embedding.device, [p for p in model.parameters() if p.requires_grad]
    adam = torch.optim.Adam(parameters, 1e-4, fused=True, capturable=device.type == "cuda")

    def work(batch: Tensor) -> None:
        with mixed_precision(device):
            value = loss(model, batch)
        for parameter, gradient in zip(parameters, torch.autograd.grad(value, parameters), strict=True):
            parameter.grad = gradient
        torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        adam.step()
        adam.zero_grad()

    step, times = Replayed(work) if device.type == "cuda" else work, []
    for _ in range(5):
        start = time.perf_counter()
        for index in range(steps):
            step(batches(index))
        parameters[0].sum().item()
        times.append(1e3 * (time.perf_counter() - start) / steps)
    return statistics.median(times[1:])


def _measure(
    options: Options,
    model: Transformer,
    loss: Loss,
    batches: Callable[[int], Tensor],
    target: Target,
    rate: float,
) -> Result:
    plain = _plain_ms(copy.deepcopy(model), loss, batches, options.steps(25))
    steps = {"learn_steps": 100, "pressure_steps": 1000, "recover_steps": 100}
    schedule = Schedule(**{key: options.steps(count) for key, count in steps.items()}, learning_rate=rate)
    lasso = GaugeLasso(model, target, schedule)
    history = [asdict(progress) for progress in train(lasso, loss, batches)]
    for entry, last in zip(history, [0] + [entry["step"] for entry in history], strict=False):
        entry["steps"] = entry["step"] - last
        entry["ms"] = 1e3 * entry["seconds"] / entry["steps"]
    pressed = [entry for entry in history if entry["phase"] == "pressure"]
    full_size = statistics.median(entry["ms"] for entry in pressed if entry["fma"] == lasso.state.start_fma)
    return {
        "plain_ms": plain,
        "no_pressure_ms": statistics.median(entry["ms"] for entry in history if entry["phase"] == "learn"),
        "pressure_ms": full_size,
        "ratio": full_size / plain,
        "whole_pressure_phase_ms": 1e3
        * sum(e["seconds"] for e in pressed)
        / sum(e["steps"] for e in pressed),
        "final_ms": statistics.median(entry["ms"] for entry in history if entry["phase"] == "recover"),
        "fma_kept": lasso.fma / lasso.state.start_fma,
        "course": [[entry["step"], round(entry["ms"], 3), entry["fma"], entry["phase"]] for entry in history],
    }


def on_division(options: Options) -> Result:
    torch.manual_seed(0)
    large, problems = Transformer(division.LARGE).to(options.device), division.batches(0, options)
    return _measure(options, large, division.loss, problems, Target(context=division.CONTEXT, fma=0.02), 1e-3)


def on_minilm(options: Options) -> Result:
    inputs = pretrained.inputs_of(replace(minilm.job(options, "step-time"), steps=20))
    teacher, texts = inputs.teacher, inputs.batches
    half = Target(context=minilm.CONTEXT, fma=0.5, multiple=32)
    return _measure(options, copy.deepcopy(teacher), distillation_loss(teacher), texts, half, 1e-3)


def measure(options: Options) -> Result:
    keep(result := {"division": on_division(options)})
    return result | {"minilm": on_minilm(options)}


def plot(result: Result, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for panel, (name, run) in zip(
        figure.subplots(1, len(result), squeeze=False)[0], result.items(), strict=True
    ):
        steps, times, fma, phases = zip(*run["course"], strict=True)
        pressed = [step for step, phase in zip(steps, phases, strict=True) if phase == "pressure"]
        panel.axvspan(pressed[0], pressed[-1], color="0.93", label="under pressure")
        panel.plot(steps, times, ".-", label="step, with inspections and cuts")
        panel.axhline(run["plain_ms"], color="0.3", linestyle="--", label="plain Adam step at full size")
        panel.plot(
            steps, [run["plain_ms"] * value / fma[0] for value in fma], label="FMA, scaled to that line"
        )
        top = 1.1 * max(times[2:] or times)  # The first steps load kernels.
        panel.set(title=name, xlabel="step", ylabel="ms a step", ylim=(0, min(top, 4 * run["plain_ms"])))
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)

"""What the benchmarks on pretrained models share: their files, the two commands, and the figures kept."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.compaction.harness import Options, Result, finish, keep, watch
from gaugelasso import Conversion, GaugeLasso, GaugeLassoError, Job, Transformer, compact, convert
from gaugelasso.export.writer import reopen
from gaugelasso.inputs import Inputs
from gaugelasso.method.distillation import distillation_loss
from gaugelasso.model.source import open_source
from gaugelasso.options import plan
from gaugelasso.report.quality import compare
from testbed.shell import locked


def folder(options: Options, name: str) -> Path:
    return options.out / "models" / name


def job(options: Options, model: str, name: str, *, steps: int, **settings: Any) -> Job:
    """On the benchmarks' text, judged on other lines of the same kind, unless `settings` say otherwise."""
    usual = {"data": options.text("training.txt"), "eval_data": options.text("fresh.txt")}
    return Job(
        model=options.model(model),
        out=folder(options, f"{model}.{name}"),
        device=options.device,
        steps=options.steps(steps),
        checkpoint_seconds=600,
        **usual | settings,
    )


def inputs_of(job: Job) -> Inputs:
    """The same batches as `compact` makes, for a peer to train on. A model's peers share its text."""
    shutil.rmtree(job.out, ignore_errors=True)
    generated = job.out.with_name(f"{Path(job.model).name}.{job.steps}.generated")
    inputs = Inputs(job, torch.device(job.device or "cpu"), generated)
    with locked(generated.name):
        inputs.batches(0)  # The first to ask writes the text.
    return inputs


def rescheduled(inputs: Inputs, **changes: Any) -> GaugeLasso:
    """The command's training, with a change to its schedule that no option makes."""
    target, schedule = plan(inputs.job, inputs.source)
    lasso = inputs.student(target, replace(schedule, **changes))
    return finish(lasso, distillation_loss(inputs.teacher), inputs.batches)


def cut_once(inputs: Inputs) -> GaugeLasso:
    """One ranking and one cut after the warm-up. Recovery gets the steps that pressure would have had."""
    schedule = plan(inputs.job, inputs.source)[1]
    return rescheduled(inputs, pressure_steps=0, recover_steps=schedule.steps - schedule.learn_steps)


def judged(model: Transformer, inputs: Inputs) -> Result:
    found = compare(
        model, inputs.teacher, inputs.held_out, inputs.source.tokenizer, labels=inputs.source.labels
    )
    return _quality(found.before, found.after) | {"judged_on": inputs.evaluation()["count"]}


def judged_on(model: Transformer, job: Job, text: Path) -> Result:
    return judged(model, Inputs(replace(job, eval_data=text), torch.device(job.device or "cpu")))


def export_judged_on(job: Job, text: Path) -> Result:
    return judged_on(reopen(job.out, open_source(job.model)).to(job.device), job, text)


def _quality(before: Result, after: Result) -> Result:
    ratio = {"perplexity_ratio": after["perplexity"] / before["perplexity"]} if "perplexity" in after else {}
    return after | ratio


def _figures(report: Result) -> Result:
    kept = ("status", "fma_kept", "speedup", "measured_on", "export", "training")
    figures = _quality(report["before"], report["after"]) | {
        key: report[key] for key in kept if key in report
    }
    return figures | {"judged_on": report["evaluation"]["count"]}


def compacted(job: Job) -> Result:
    """A missed target is a result too. `seconds` is the whole command's, beside whatever else is running."""
    shutil.rmtree(job.out, ignore_errors=True)
    start = time.monotonic()
    try:
        result = _figures(compact(job, watch))
    except GaugeLassoError as error:
        if error.exit_code != 3:
            raise
        result = (_figures(error.report) if error.report else {}) | {"error": str(error).split("; see ")[0]}
    return result | {"steps": job.steps, "seconds": time.monotonic() - start}


def confirmed(options: Options, job: Job) -> Result:
    """As `compacted`, and judged again on lines that no default was chosen on."""
    result = compacted(job)
    if result.get("status") == "ok":
        result["untouched"] = export_judged_on(job, options.text("untouched.txt"))
    keep(result)
    return result


def converted(job: Job, to: Any, *, export: bool = False) -> Result:
    """The job's original, or its export, with no training."""
    assert job.eval_data
    out = job.out.with_name(f"{job.out.name}-{to}" if export else job.out.name)
    shutil.rmtree(out, ignore_errors=True)
    model = str(job.out) if export else job.model
    conversion = Conversion(model=model, to=to, eval_data=job.eval_data, out=out, device=job.device)
    return _figures(convert(conversion))


def with_int8(route: Callable[[Job], Result], job: Job) -> Result:
    """An encoder's run, and then its export in 8 bits."""
    return route(job) | {"int8": converted(job, "onnx-int8", export=True)}

"""`gaugelasso compact` as a function: open, distil under pressure, export, judge."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from gaugelasso import ranks
from gaugelasso.errors import BudgetError, QualityError, SpeedError
from gaugelasso.export.folder import Folder
from gaugelasso.export.writer import reopen
from gaugelasso.files import read_json, replacing, write_json
from gaugelasso.inputs import Inputs
from gaugelasso.judging import REPORT_VERSION, failure, judge, with_quality
from gaugelasso.method.checkpoint import load_checkpoint, save_checkpoint
from gaugelasso.method.distillation import distillation_loss
from gaugelasso.method.lasso import GaugeLasso
from gaugelasso.method.state import Progress
from gaugelasso.method.training import train
from gaugelasso.options import Job, choose_device, memory_errors, plan
from gaugelasso.report.plot import plot_report

Watcher = Callable[[Progress], None] | None
STATUS: dict[type, str] = {BudgetError: "budget", QualityError: "quality", SpeedError: "speed"}


def compact(job: Job, on_progress: Watcher = None) -> dict[str, Any]:
    """Runs the job, or what is left of it, and returns the report. Under `torchrun`, other ranks return {}.

    Every foreseen failure is a `GaugeLassoError`. After a missed gate or budget the report is still
    written, and the model is in `rejected/`. If `on_progress` raises KeyboardInterrupt, that step is saved.
    """
    device, folder = choose_device(job.device), Folder(Path(job.out))
    with ranks.joined(device), folder.locked() if ranks.rank() == 0 else nullcontext(), memory_errors():
        if job.learning_rate is None:  # A run goes on as it began, though a release has changed the default.
            job = replace(job, learning_rate=folder.begun().get("learning_rate"))
        report = _compact(Inputs(job, device, folder.generated), folder, on_progress)
    if report and (error := failure(report, job)):
        error.report = report
        raise error
    return report


def _compact(inputs: Inputs, folder: Folder, on_progress: Watcher) -> dict[str, Any]:
    if ranks.rank() == 0:
        folder.claim(_identity(inputs))
    ranks.average(torch.zeros(1, device=inputs.device)).item()  # The other ranks wait here for the claim.
    if folder.report.exists() and (earlier := read_json(folder.report))["status"] == "ok":
        return _judged_again(earlier, inputs, folder) if ranks.rank() == 0 else {}

    lasso = inputs.student(*plan(inputs.job, inputs.source))
    if folder.checkpoint.exists():
        load_checkpoint(lasso, folder.checkpoint)
    resumed_at = lasso.state.step
    _train(lasso, inputs, folder, on_progress)
    if ranks.rank():
        return {}

    report = judge(inputs, lasso, folder.staging)
    report["training"]["resumed_at_step"] = resumed_at
    error = failure(report, inputs.job)
    report["status"] = STATUS[type(error)] if error else "ok"
    with replacing(folder.plot) as path:
        plot_report(report, path)
    folder.publish(report)
    return report


def _train(lasso: GaugeLasso, inputs: Inputs, folder: Folder, on_progress: Watcher) -> None:
    saved = time.monotonic()
    for progress in train(lasso, distillation_loss(inputs.teacher), inputs.batches):
        if ranks.rank():
            continue
        if lasso.state.phase != progress.phase or time.monotonic() - saved >= inputs.job.checkpoint_seconds:
            save_checkpoint(lasso, folder.checkpoint)
            saved = time.monotonic()
        try:
            if on_progress:
                on_progress(progress)
        except KeyboardInterrupt:
            save_checkpoint(lasso, folder.checkpoint)
            raise


def _judged_again(earlier: dict[str, Any], inputs: Inputs, folder: Folder) -> dict[str, Any]:
    """A finished job's report, measured anew if it cannot answer this command. The model stays in place."""
    outdated = earlier["version"] < REPORT_VERSION and inputs.job.gated
    if not outdated and earlier.get("evaluation", {}).get("digest") == inputs.evaluation_digest():
        if inputs.job.gated:
            inputs.warnings()
        return earlier
    report = with_quality(earlier, inputs, reopen(folder.path, inputs.source).to(inputs.device))
    with replacing(folder.plot) as path:
        plot_report(report, path)
    write_json(folder.report, report)
    return report


def _identity(inputs: Inputs) -> dict[str, Any]:
    """What must be the same for a run to be resumed. The judging may change, and the files may move."""
    free = ("out", "max_loss_increase", "min_agreement", "eval_data", "device", "checkpoint_seconds")
    settings = {key: value for key, value in asdict(inputs.job).items() if key not in free}
    contents = {"model": inputs.source.fingerprint(), "data": inputs.digest()}
    return settings | contents | {"axes": sorted(inputs.job.axes), "drop": sorted(inputs.job.drop or ())}

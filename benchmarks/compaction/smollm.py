"""SmolLM2-135M, judged on text of another kind than it is given: the command, ablations and peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.compaction import peers, pretrained
from benchmarks.compaction.harness import Options, Result, Tasks
from gaugelasso import GaugeLasso, Job
from gaugelasso.inputs import Inputs

STEPS, SHARES, ABLATED = 1000, (0.9, 0.8, 0.6), 0.8
ADDITIONS = {"refit": True, "generated": 0.5, "drop": ("layers", "blocks")}
LONGER = {"steps": 4000, "refit": False, "drop": ()}
"""The command's defaults, but for the generated text, without which such a run would repeat its data."""


def job(options: Options, name: str, **settings: Any) -> Job:
    usual = ADDITIONS | {"steps": STEPS, "eval_data": options.text("unlike.txt")}
    usual |= {"batch_size": 1} if options.device == "cpu" else {}
    return pretrained.job(options, "smollm", name, **usual | settings)


def _command(options: Options, job: Job) -> Result:
    result = pretrained.compacted(job)
    result["same_kind"] = pretrained.export_judged_on(job, options.text("fresh.txt"))
    if job.export == "stock":
        result |= {form: pretrained.converted(job, form, export=True) for form in ("int8", "fp8")}
    return result


def _trained(options: Options, route: Callable[[Inputs], GaugeLasso], job: Job) -> Result:
    lasso = route(inputs := pretrained.inputs_of(job))
    return pretrained.judged(lasso.model, inputs) | {
        "same_kind": pretrained.judged_on(lasso.model, job, options.text("fresh.txt")),
        "fma_kept": lasso.fma / lasso.state.start_fma,
        "steps": lasso.state.step,
        "widths": lasso.model.spec.widths(),
    }


def tasks(options: Options) -> Tasks:
    """The peers train on the same mixture of given and generated text as the command."""
    command, found = partial(_command, options), {}

    def add(name: str, route: Callable[[Job], Result], **settings: Any) -> None:
        found[name] = partial(route, job(options, name, **settings))

    for share in SHARES:
        add(f"gaugelasso-{share}", command, target_fma=share)
    add("stock", command, target_fma=ABLATED, export="stock", drop=("layers",))
    for form in ("int8", "fp8"):
        add(form, partial(pretrained.converted, to=form))
    for name, route in {
        "layers": peers.dropped_layers,
        "torch-pruning": partial(peers.torch_pruning, heads=False),
        "torch-pruning-heads": partial(peers.torch_pruning, heads=True),
    }.items():
        for share in SHARES:
            add(f"{name}-{share}", partial(_trained, options, route), target_fma=share)
    add("no-refit", command, target_fma=ABLATED, refit=False)
    add("no-generated", command, target_fma=ABLATED, generated=0)
    add("no-drop", command, target_fma=ABLATED, drop=())
    add("no-data", command, target_fma=ABLATED, data=None, generated=1)
    add(
        "no-penalty",
        partial(_trained, options, partial(pretrained.rescheduled, penalty="none")),
        target_fma=ABLATED,
    )
    add("one-cut", partial(_trained, options, pretrained.cut_once), target_fma=ABLATED)
    for share in SHARES:
        add(f"longer-{share}", command, target_fma=share, **LONGER)
    add("longer-stock", command, target_fma=ABLATED, export="stock", **LONGER | {"drop": ("layers",)})
    best_peer = partial(_trained, options, partial(peers.torch_pruning, heads=True))
    add("longer-torch-pruning-heads", best_peer, target_fma=ABLATED, **LONGER)
    return found

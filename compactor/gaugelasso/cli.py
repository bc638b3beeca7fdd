"""The `gaugelasso` command. PyTorch is imported only once there is work, so help and refusals are quick."""

import io
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import progress as bars
from rich.console import Console

from gaugelasso.errors import GaugeLassoError
from gaugelasso.model.spec import KINDS
from gaugelasso.report.summary import data_summary, duration, rehearsal_summary, summary

if TYPE_CHECKING:
    from gaugelasso.method.state import Progress

LOG_SECONDS = 10

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


class Interrupted(GaugeLassoError):
    exit_code = 128 + signal.SIGINT


class Export(StrEnum):
    native = "native"
    stock = "stock"


class Form(StrEnum):
    onnx = "onnx"
    onnx_int8 = "onnx-int8"
    int8 = "int8"
    fp8 = "fp8"


def _option(text: str, default: str | bool = True) -> Any:
    return typer.Option(help=text, show_default=default)


@app.callback()
def _commands() -> None:
    """Compact transformers into smaller dense ones."""


@app.command()
def compact(
    model: Annotated[
        str, typer.Argument(help="A hub name or folder: a language model, embedder, classifier or reranker.")
    ],
    out: Annotated[Path, _option("An empty folder, or that of an interrupted run.")],
    data: Annotated[
        list[Path] | None,
        _option(
            "Like what the model will be given: text, JSON, CSV, Parquet or a folder. Repeat for more.",
            "a language model's own text",
        ),
    ] = None,
    target_fma: Annotated[float | None, _option("The share of the FMA to keep.", "0.5")] = None,
    target_loss: Annotated[
        float | None, _option("Shrink only while the distillation loss is below this.")
    ] = None,
    target_speedup: Annotated[
        float | None, _option("Be this many times faster on --device, to within 10%, or fail.")
    ] = None,
    max_loss_increase: Annotated[
        float | None,
        _option("Fail if the held-out loss rises by more: nats a token, or 1 for a constant answer."),
    ] = None,
    min_agreement: Annotated[
        float | None, _option("Fail below this share of the original's answers, in the task's own measure.")
    ] = None,
    eval_data: Annotated[list[Path] | None, _option("Judge on this.", "5% of --data")] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Only show the data as parsed, the time and the memory."),
    ] = False,
    steps: Annotated[int, _option("Training steps in all.")] = 4000,
    export: Annotated[
        Export, _option("Per-layer widths, or uniform ones for plain transformers.")
    ] = Export.native,
    axes: Annotated[str, _option("The axes that may shrink.")] = ",".join(KINDS),
    drop: Annotated[
        str | None,
        _option(
            "What may go whole: 'layers', 'blocks', 'layers,blocks' or 'none'.",
            "none; all with --target-speedup",
        ),
    ] = None,
    generated: Annotated[
        float | None,
        _option("The share of the training text that a language model writes itself.", "0; 1 with no --data"),
    ] = None,
    multiple: Annotated[int | None, _option("Round widths to this.", "32; 8 for narrow models")] = None,
    context: Annotated[int | None, _option("Tokens a row.", "128; 512 for a decoder on a GPU")] = None,
    batch_size: Annotated[int | None, _option("Rows a step, for each process.", "by device")] = None,
    learning_rate: Annotated[float | None, _option("Adam's, until recovery.", "by model and batch")] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="After each cut, make up for it by least squares.")
    ] = False,
    text_field: Annotated[str, _option("The field or column that holds the text.")] = "text",
    pair_field: Annotated[
        str | None, _option("That of a pair's second text. Give '' for single texts.", "text_pair")
    ] = None,
    seed: Annotated[int, _option("Chooses the held-out text and the order of batches.")] = 0,
    device: Annotated[str | None, _option("cpu, cuda or cuda:N.", "a GPU if there is one")] = None,
    checkpoint_seconds: Annotated[float, _option("The time between checkpoints.")] = 60,
) -> None:
    """Distil MODEL into a smaller one, and write it with report.json. Repeat the command to resume.

    Exit codes: 2 bad input, 3 quality gate or speed-up missed, 4 budget missed, 5 loss not finite,
    6 loss target below the training noise, 7 folder in use, 8 export failed, 130 interrupted.
    """
    options: dict[str, Any] = dict(locals()) | {
        "export": export.value,
        "axes": tuple(a.strip() for a in axes.split(",")),
        "drop": drop if drop is None else tuple(d.strip() for d in drop.split(",") if d.strip() != "none"),
    }
    import torch

    from gaugelasso import job, rehearsal
    from gaugelasso.options import Job

    torch.set_flush_denormal(True)  # Dying weights pass through the denormals, which CPUs handle slowly.
    _quieten_transformers()
    if options.pop("dry_run"):
        print(rehearsal_summary(rehearsal.rehearse(Job(**options))))
        return
    with _progress() as show, _stopping_cleanly(show) as watch:
        report = job.compact(Job(**options), watch)
    if report:
        if "data" in report:
            print(f"Data: {data_summary(report['data'])}.")
        print(summary(report))
        print(f"Wrote the {report['export']['format']} export and report.json to {out}")


@app.command()
def convert(
    model: Annotated[str, typer.Argument(help="An export of `compact`, or any model that it takes.")],
    to: Annotated[Form, _option("ONNX is for encoders, and int8 and fp8 are for language models.")],
    eval_data: Annotated[list[Path], _option("Judge on this. It takes what `compact` takes.")],
    out: Annotated[Path, _option("An empty folder.")],
    original: Annotated[
        str | None, _option("Judge against this.", "the model that an export's report names, or MODEL")
    ] = None,
    max_loss_increase: Annotated[float | None, _option("Fail if the loss rises by more.")] = None,
    min_agreement: Annotated[
        float | None, _option("Fail below this share of the original's answers.")
    ] = None,
    context: Annotated[int | None, _option("Tokens a row.", "128; 512 for a decoder on a GPU")] = None,
    text_field: Annotated[str, _option("The field or column that holds the text.")] = "text",
    pair_field: Annotated[str | None, _option("That of a pair's second text.", "text_pair")] = None,
    device: Annotated[str | None, _option("Where PyTorch judges.", "a GPU if there is one")] = None,
) -> None:
    """Write MODEL as ONNX or in 8 bits, with report.json. It trains nothing.

    Exit codes: 2 bad input, 3 quality gate missed, 7 folder in use, 8 export failed.
    """
    options: dict[str, Any] = dict(locals()) | {"to": to.value}
    os.environ.setdefault("TQDM_DISABLE", "1")  # compressed-tensors draws six bars, for a few seconds' work.
    from gaugelasso import conversion

    _quieten_transformers()
    print(summary(conversion.convert(conversion.Conversion(**options))))
    print(f"Wrote the {to.value} model and report.json to {out}")


def _quieten_transformers() -> None:
    import transformers

    logging: Any = transformers.logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()


@contextmanager
def _stopping_cleanly(show: Callable[["Progress"], None]) -> Iterator[Callable[["Progress"], None]]:
    """While training, Ctrl-C waits for the next inspection, the only time at which a run can be saved."""
    # Under torchrun, the other processes would stop at once, and this one would wait for them.
    alone, training, asked, stopped_at = os.environ.get("WORLD_SIZE", "1") == "1", False, False, ""

    def interrupt(*_: object) -> None:
        nonlocal asked
        if asked or not (training and alone):
            raise KeyboardInterrupt
        asked = True
        os.write(2, b"\nSaving within a few steps. Press Ctrl-C again to stop at once.\n")

    def watch(progress: "Progress") -> None:
        nonlocal training, stopped_at
        training = progress.step < progress.steps
        show(progress)
        if asked:
            stopped_at = f" and saved at step {progress.step} of {progress.steps}"
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGINT, interrupt)
    try:
        yield watch
    except KeyboardInterrupt:
        advice = "repeat the command to resume from the last checkpoint"
        raise Interrupted(f"stopped{stopped_at}; {advice}") from None
    finally:
        signal.signal(signal.SIGINT, earlier)


@contextmanager
def _progress() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console, logged = Console(stderr=True), -float(LOG_SECONDS)
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.MofNCompleteColumn()
    hidden = not console.is_terminal or os.environ.get("RANK", "0") != "0"
    bar = bars.Progress(*columns, bars.TimeRemainingColumn(), console=console, transient=True, disable=hidden)
    task = bar.add_task("preparing", total=None)
    recent: deque[tuple[int, float]] = deque(maxlen=20)

    def show(progress: "Progress") -> None:
        nonlocal logged
        text = f"{progress.phase:8} loss {progress.loss:.4f}  FMA {progress.fma:,.0f}"
        last = progress.step == progress.steps
        bar.update(
            task, description="exporting" if last else text, completed=progress.step, total=progress.steps
        )
        recent.append((progress.step, time.monotonic()))
        (first, then), (_, now) = recent[0], recent[-1]
        if hidden and (last or len(recent) == 2 or now - logged >= LOG_SECONDS):
            logged = now
            if first < progress.step < progress.steps:
                pace = (now - then) / (progress.step - first)
                text += f"  about {duration(pace * (progress.steps - progress.step))} left"
            print(f"step {progress.step}/{progress.steps}  {text}", file=sys.stderr, flush=True)

    if hidden:
        yield show
        return
    with bar:
        yield show


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The user's text is shown, in whatever locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except GaugeLassoError as error:
        if error.report:
            print(summary(error.report), flush=True)
        print(f"gaugelasso: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:
        extra = "convert" if "convert" in sys.argv[1:2] else "compute"
        print(f"gaugelasso: {error.name} is missing; install this package's `{extra}` extra", file=sys.stderr)
        sys.exit(1)

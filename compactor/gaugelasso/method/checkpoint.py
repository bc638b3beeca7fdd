"""A whole run in one safetensors file: weights, Adam's moments, shapes and the controller."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from gaugelasso.errors import InputError, require
from gaugelasso.files import write_tensors
from gaugelasso.method.axes import Scores
from gaugelasso.method.controller import Controller
from gaugelasso.method.lasso import GaugeLasso
from gaugelasso.method.state import Progress, State
from gaugelasso.model.spec import Spec
from gaugelasso.model.transformer import Transformer

VERSION = 2
BY_CHANNEL = "last", "slopes", "pressed"
"""The controller's fields that are stored as tensors."""


def save_checkpoint(lasso: GaugeLasso, path: Path | str) -> None:
    """Atomic. Call it at an inspection, that is when a step has returned progress."""
    adam, controller = lasso.adam, lasso.controller
    groups = {
        "model": lasso.model.state_dict(),
        "first": adam.views(adam.first),
        "second": adam.views(adam.second),
    }
    header = {
        **lasso.model.spec.stored(),
        "frozen": lasso.model.frozen(),
        "state": asdict(lasso.state),
        "controller": None,
    }
    if controller:
        header["controller"] = {k: v for k, v in vars(controller).items() if k not in BY_CHANNEL}
        for group in BY_CHANNEL:
            scores = getattr(controller, group)
            groups[group] = {f"{axis.kind}.{axis.layer}": torch.tensor(s) for axis, s in scores.items()}
    tensors = {f"{group}/{name}": t for group, named in groups.items() for name, t in named.items()}
    write_tensors(Path(path), tensors, {"gaugelasso": json.dumps(header)})


def load_checkpoint(lasso: GaugeLasso, path: Path | str) -> None:
    """Moves `lasso`, made with the run's own target and schedule, and its model to the saved step."""
    groups: dict[str, dict[str, torch.Tensor]] = {g: {} for g in ("model", "first", "second", *BY_CHANNEL)}
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["gaugelasso"])
            require(header["version"] <= VERSION, f"{path} was written by a newer GaugeLasso")
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                groups[group][name] = file.get_tensor(key)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a readable checkpoint ({error}); remove it to start over") from error
    model = Transformer.from_tensors(Spec.from_dict(header["spec"]), groups["model"], header["frozen"])
    lasso.model.become(model.to(lasso.adam.device))
    history = [Progress(**entry) for entry in header["state"]["history"]]
    lasso.state = State(**header["state"] | {"history": history})
    lasso.controller = header["controller"] and Controller(**header["controller"])
    lasso.attach(steps=lasso.state.step)
    lasso.adam.fill(lasso.adam.first, groups["first"])
    lasso.adam.fill(lasso.adam.second, groups["second"])

    def scores(group: str) -> Scores:
        names = {axis.id: f"{axis.id.kind}.{axis.id.layer}" for axis in lasso.penalty.axes}
        return {axis: groups[group][name].numpy() for axis, name in names.items() if name in groups[group]}

    if lasso.controller:
        for group in BY_CHANNEL:
            setattr(lasso.controller, group, scores(group))
        lasso.refocus()

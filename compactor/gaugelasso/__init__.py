"""Compacts transformers into smaller dense ones. Names load on first use, as PyTorch is slow to import."""

import importlib
from typing import TYPE_CHECKING, Any

from gaugelasso.export import registration

if TYPE_CHECKING:
    from gaugelasso.conversion import Conversion, convert
    from gaugelasso.errors import GaugeLassoError
    from gaugelasso.export.native import load, save
    from gaugelasso.job import compact
    from gaugelasso.method.checkpoint import load_checkpoint, save_checkpoint
    from gaugelasso.method.lasso import GaugeLasso
    from gaugelasso.method.settings import Schedule, Target
    from gaugelasso.method.state import Progress
    from gaugelasso.method.training import train
    from gaugelasso.model.families import from_transformers, to_transformers
    from gaugelasso.model.spec import Layer, Spec
    from gaugelasso.model.transformer import Transformer
    from gaugelasso.options import Job
    from gaugelasso.report.measures import verdicts

__all__ = [
    "Conversion",
    "GaugeLasso",
    "GaugeLassoError",
    "Job",
    "Layer",
    "Progress",
    "Schedule",
    "Spec",
    "Target",
    "Transformer",
    "compact",
    "convert",
    "from_transformers",
    "load",
    "load_checkpoint",
    "save",
    "save_checkpoint",
    "to_transformers",
    "train",
    "verdicts",
]

_MODULES = {
    "method.checkpoint": ("load_checkpoint", "save_checkpoint"),
    "conversion": ("Conversion", "convert"),
    "errors": ("GaugeLassoError",),
    "model.families": ("from_transformers", "to_transformers"),
    "job": ("compact",),
    "options": ("Job",),
    "method.lasso": ("GaugeLasso",),
    "method.state": ("Progress",),
    "model.transformer": ("Transformer",),
    "export.native": ("load", "save"),
    "report.measures": ("verdicts",),
    "method.settings": ("Schedule", "Target"),
    "model.spec": ("Layer", "Spec"),
    "method.training": ("train",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"gaugelasso.{module}"), name)
    raise AttributeError(f"module 'gaugelasso' has no attribute {name!r}")


registration.register()

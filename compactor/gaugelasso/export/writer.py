"""Writes either export with its tokenizer, reads it back, and checks that it computes the same."""

import shutil
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from gaugelasso.errors import ExportError, InputError, require
from gaugelasso.export import native
from gaugelasso.export.auto_config import write_config
from gaugelasso.files import read_json
from gaugelasso.model.families import from_transformers, to_transformers
from gaugelasso.model.source import Source
from gaugelasso.model.transformer import Transformer

Format = Literal["native", "stock"]
TOLERANCE = 1e-3


def run(model: Any, tokens: Tensor) -> Tensor:
    """The logits or last hidden state, of one of our models or one of transformers'."""
    result: Tensor = model(tokens) if isinstance(model, Transformer) else model(tokens, use_cache=False)[0]
    return result


@torch.no_grad()
def difference(model: Any, reference: Any, tokens: Tensor) -> float:
    """‖a - b‖ / ‖b‖ of the two models' outputs."""
    got, wanted = (run(m, tokens.to(next(m.parameters()).device)).cpu() for m in (model, reference))
    return float((got - wanted).norm() / wanted.norm())


@torch.no_grad()
def export(
    model: Transformer, source: Source, kind: Format, folder: Path, tokens: Tensor
) -> tuple[Any, float]:
    """Rounds `model` to the source's precision and writes it. Returns the reloaded model and its error."""
    for parameter in model.parameters():
        parameter.copy_(parameter.to(source.dtype))
    tolerance = TOLERANCE
    try:
        folder.mkdir()
        if kind == "native":
            native.save(model, folder, dtype=source.dtype, max_tokens=source.longest)
            write_config(folder, model.spec, source.model, max_tokens=source.longest, dtype=source.dtype)
            reloaded: Any = native.load(folder)
        else:
            stock = to_transformers(model, source.model)
            stock.to(source.dtype).save_pretrained(folder)
            reloaded = open_stock(folder, source)
            if model.spec.qk_norm_eps not in (None, model.spec.eps):  # Q and K were rescaled, then rounded.
                tolerance = max(TOLERANCE, 4 * torch.finfo(source.dtype).eps)
        write_companions(source, folder)
        if not source.images and not _same_tokenizer(folder, source.tokenizer):
            raise ExportError(f"the tokenizer of the {kind} export differs from the original's once reloaded")
    except (OSError, SafetensorError, ValueError) as error:
        raise ExportError(f"cannot write and reload the {kind} export: {error}") from error
    error_size = difference(reloaded, model, tokens)
    if not error_size <= tolerance:
        raise ExportError(f"the reloaded {kind} export differs from the trained model by {error_size:.2g}")
    return reloaded, error_size


def write_companions(source: Source, folder: Path) -> None:
    """All that stands beside the weights, which must be there already."""
    for name, path in source.side_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    source.tokenizer.save_pretrained(folder)
    for path in folder.glob("*.safetensors"):  # The library writes them for their owner alone.
        path.chmod(folder.stat().st_mode & 0o666)


def _same_tokenizer(folder: Path, original: Any) -> bool:
    sample, reloaded = (
        "The 3 quick brown foxes,\nnaïvely.",
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    same = reloaded.encode(sample) == original.encode(sample)
    return bool(same and reloaded.chat_template == original.chat_template)


def open_stock(folder: Path, source: Source) -> Any:
    return type(source.model).from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def reopen(folder: Path, source: Source) -> Transformer:
    """Either export of `source`, as one of our models."""
    if (folder / native.DESCRIPTION).exists():
        return native.load(folder)
    kind = read_json(folder / "config.json").get("model_type")
    require(kind == source.model.config.model_type, f"{folder} holds a model of another family, {kind}")
    try:
        return from_transformers(open_stock(folder, source), pooling=source.pooling)
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"cannot load the model in {folder}: {error}") from error

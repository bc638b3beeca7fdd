"""Opens the model that is to be compacted. Nothing here writes to it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from gaugelasso.errors import InputError, require
from gaugelasso.files import read_json
from gaugelasso.model.layouts import FAMILIES, IMAGE, SEQUENCE, TOKEN, check_supported
from gaugelasso.model.shapes import classifier_modules, spec_of

SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


@dataclass(frozen=True, kw_only=True)
class Source:
    model: Any
    """In float32, on the CPU."""
    tokenizer: Any
    """Or the image processor."""
    dtype: torch.dtype
    """As it was stored."""
    pooling: Literal["mean", "cls"]
    side_files: dict[str, Path]
    """Settings for generation or for sentence-transformers, by name. Exports get copies."""

    @property
    def longest(self) -> int:
        """The most tokens in one input."""
        spec = spec_of(self.model, self.pooling)
        return spec.positions - spec.position_offset or self.model.config.max_position_embeddings

    @property
    def images(self) -> bool:
        return bool(self.model.main_input_name == "pixel_values")

    @property
    def labels(self) -> list[str]:
        return [str(name) for _, name in sorted(self.model.config.id2label.items())]

    @property
    def chooses_labels(self) -> bool:
        """A reranker has a classifier's head too, with one output, which is a score."""
        return bool(classifier_modules(self.model)) and len(self.labels) > 1

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        whole = self.model if classifier_modules(self.model) else self.model.base_model
        for tensor in whole.parameters():
            digest.update(tensor.detach().flatten()[:: max(1, tensor.numel() // 4096)].numpy().tobytes())
        return digest.hexdigest()


def _find(name: str, file: str, *, required: bool = False) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    require(not name.startswith(("/", ".", "~")), f"{name} is not a folder")
    try:
        found = cached_file(name, file)
    except (OSError, ValueError) as error:
        if required:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{name} is neither a folder nor a model on the hub: {reason}") from error
        return None
    return Path(found) if found else None


def _sentence_files(name: str) -> tuple[Literal["mean", "cls"], dict[str, Path]]:
    files = {file: path for file in SENTENCE_FILES if (path := _find(name, file))}
    pooling = "mean"
    for module in read_json(files["modules.json"]) if "modules.json" in files else []:
        kind = module["type"].rpartition(".")[2]
        require(kind in ("Transformer", "Pooling", "Normalize"), f"its {kind} module is not supported")
        file = f"{module['path']}/config.json"
        require(
            Path(file).parent.name == module["path"], f"its module path {module['path']!r} is not supported"
        )
        if kind == "Pooling" and (path := _find(name, file)):
            files[file], config = path, read_json(path)
            modes = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
            pooling = config.get("pooling_mode") or "+".join(mode.split("_", 2)[2] for mode in modes)
    require(pooling in ("mean", "mean_tokens", "cls", "cls_token"), f"{pooling} pooling is not supported")
    return "cls" if pooling.startswith("cls") else "mean", files


def open_source(name: str, *, images: bool = False) -> Source:
    """`name` is a folder or a hub name. A model of images is refused unless the caller can take one."""
    path = _find(name, "config.json", required=True)
    config = read_json(path) if path else {}
    require(isinstance(config, dict), f"{path} does not describe a model")
    native = config.get("model_type") == "gaugelasso" if path else _find(name, "gaugelasso.json")
    require(not native, f"{name} is a native export; start from the original")
    require(path, f"{name} has no config.json")
    head, family = check_supported(config), FAMILIES[config["model_type"]]
    visual = IMAGE in family.heads
    require(images or not visual, f"{name} takes images, not text")
    pooling, side_files = ("mean", {}) if family.causal else _sentence_files(name)
    if family.causal and (generation := _find(name, "generation_config.json")):
        side_files = {generation.name: generation}
    kept = "ForCausalLM" if family.causal else head if head in (SEQUENCE, TOKEN, IMAGE) else ""
    loader, reader = getattr(transformers, f"AutoModel{kept}"), "ImageProcessor" if visual else "Tokenizer"
    try:
        # By default transformers downloads GPU kernels, and puts them in the place of some layers.
        model, loading = loader.from_pretrained(
            name, dtype="auto", output_loading_info=True, use_kernels=False
        )
        tokenizer = getattr(transformers, f"Auto{reader}").from_pretrained(name)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        what = "image processor" if visual else "tokenizer"
        raise InputError(f"cannot load {name} and its {what}: {error}") from error
    missing = sorted(loading["missing_keys"])
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    missing = [key for key in missing if not key.startswith("pooler.")]
    require(not missing, f"{name} lacks {len(missing)} weights, such as {', '.join(missing[:3])}")
    require(visual or len(tokenizer) > len(set(tokenizer.all_special_ids)), f"{name} has no tokenizer files")
    dtype = model.dtype
    return Source(
        model=model.float().eval(),
        tokenizer=tokenizer,
        dtype=dtype,
        pooling="cls" if pooling == "cls" else "mean",
        side_files=side_files,
    )

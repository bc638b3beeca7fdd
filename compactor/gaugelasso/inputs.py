"""What a job works on: the original model, the rows to train on and the rows to judge on."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from gaugelasso import ranks
from gaugelasso.data import generated, images
from gaugelasso.data import rows as packing
from gaugelasso.data.documents import PAIR_FIELD, Documents, read_documents
from gaugelasso.errors import require
from gaugelasso.export.writer import TOLERANCE, difference
from gaugelasso.files import write_tensors
from gaugelasso.method import refit
from gaugelasso.method.distillation import distillation_sensitivity, positions_in
from gaugelasso.method.lasso import GaugeLasso
from gaugelasso.method.settings import Schedule, Target
from gaugelasso.model.families import from_transformers
from gaugelasso.model.source import open_source
from gaugelasso.model.transformer import Transformer
from gaugelasso.options import Job, listed, with_defaults
from gaugelasso.report.gate import ROUGH, check_evidence
from gaugelasso.report.stopwatch import Stopwatch

REHEARSED_ROWS = 4
NUDGE = 1e-3
"""Of each weight. It is enough to change some of them in bf16."""


class Inputs:
    """Files are read at once. Tokenising waits until rows are needed, so that refusals are quick."""

    def __init__(self, job: Job, device: torch.device, generated_file: Path | None = None) -> None:
        """Generated rows are kept in `generated_file`. Without one, a few stand for all, for a dry run."""
        self._generated_file = generated_file
        self.source, self.device = open_source(job.model, images=True), device
        self.job = with_defaults(job, self.source, device)
        self.teacher = from_transformers(self.source.model, pooling=self.source.pooling).to(device)
        self.documents = self._read(listed(job.data)) if listed(job.data) else Documents(items=[], files=0)
        self._evaluation, self._seen = None, 0
        if paths := listed(job.eval_data):
            given, trained = self._read(paths), set(self.documents.items)
            self._evaluation = replace(given, items=[item for item in given.items if item not in trained])
            self._seen = len(given.items) - len(self._evaluation.items)
            require(
                self._evaluation.items,
                "all of --eval-data is also in --data; give other data, or leave it out to have 5% held out",
            )

    def judge_on_all(self) -> None:
        """For a job that trains on nothing."""
        self._evaluation = self.documents

    def _read(self, paths: Sequence[Path]) -> Documents:
        spec, job = self.teacher.spec, self.job
        head, named = spec.classifier, job.pair_field
        takes_pairs = head is not None and head.reads != "token" and not spec.patch
        require(takes_pairs or not named, "only a sequence classifier or a reranker takes --pair-field")
        if spec.patch:
            return images.find_images(paths)
        pair_field = None if not takes_pairs else PAIR_FIELD if named is None else named
        return read_documents(
            paths,
            field=job.text_field,
            pair_field=pair_field,
            only_pairs=bool(pair_field and (named or (head and head.scores))),
            passages=spec.causal,
            chat=partial(packing.chat_text, self.source.tokenizer),
        )

    def _pack(self, documents: Documents, enough: int) -> Tensor:
        spec, job = self.teacher.spec, self.job
        assert job.context is not None
        if spec.patch:
            paths = images.shuffled(documents, job.seed)[: -(-enough // job.context)]
            return images.image_rows(paths, self.source.tokenizer).to(self.device)
        pack = packing.decoder_rows if spec.causal else packing.encoder_rows
        rows = pack(documents.items, self.source.tokenizer, context=job.context, enough=enough, seed=job.seed)
        largest = int((rows if spec.causal else rows[:, 0]).max()) if len(rows) else 0
        require(largest < spec.inputs, f"the tokenizer gives token {largest}, which the model lacks")
        return rows.to(self.device)

    @cached_property
    def _split(self) -> tuple[Tensor, Tensor]:
        job = self.job
        assert job.context is not None
        assert job.batch_size is not None
        needed, share = job.steps * job.batch_size * ranks.count(), job.generated or 0
        if not self.documents.items:
            least = math.ceil(ROUGH["tokens"] / (job.context - 1))
            held_out = max(
                least, min(int(packing.HELD_OUT_SHARE * needed), packing.HELD_OUT_TOKENS // job.context)
            )
            rows = self._generated(needed, held_out)
            return rows[held_out:], rows[:held_out]
        enough = needed * job.context + packing.HELD_OUT_TOKENS
        require(len(self.documents.items) > 1 or not self.source.images, "there must be at least two images")
        given, held = packing.split(self._pack(self.documents, enough), job.context)
        if not share:
            return given, held
        own = self._generated(math.ceil(share * needed))
        return own if share == 1 else generated.mixed(given, own, share, needed), held

    def _generated(self, training: int, held_out: int = 0) -> Tensor:
        path, context = self._generated_file, self.job.context or 1
        if path and path.exists():
            return load_file(path)["rows"].to(self.device)
        count = min(training, max(1, generated.MOST_TOKENS // context)) + held_out
        write = partial(generated.generated_rows, self.teacher, self.source.tokenizer, context=context)
        rows = write(count=count if path else min(count, REHEARSED_ROWS), seed=self.job.seed)
        if path and ranks.rank() == 0:
            write_tensors(path, {"rows": rows})
        return generated.repeated(rows, count)

    @cached_property
    def batches(self) -> packing.Batches:
        """The same with or without evaluation data, so that a run can be resumed with another."""
        rows, job = self._split[0], self.job
        vary = (
            partial(packing.swapped, special=self.source.tokenizer.all_special_ids) if self._swaps else None
        )
        return packing.Batches(rows, job.batch_size or 1, job.seed, vary)

    @property
    def _swaps(self) -> bool:
        """One label for a whole text is soon learnt by heart. But a loss target is for the text as given."""
        head = self.teacher.spec.classifier
        labels_texts = head is not None and head.reads != "token" and self.source.chooses_labels
        single = not self.source.images and not any(isinstance(item, tuple) for item in self.documents.items)
        return labels_texts and single and self.job.target_loss is None

    @property
    def training_rows(self) -> int:
        return len(self._split[0])

    @cached_property
    def held_out(self) -> Tensor:
        if self._evaluation is None:
            return self._split[1]
        rows = self._pack(self._evaluation, packing.HELD_OUT_TOKENS)
        require(len(rows), f"--eval-data is shorter than one row of {self.job.context} tokens")
        return rows[: max(1, packing.HELD_OUT_TOKENS // (self.job.context or 1))]

    @property
    def held_out_images(self) -> list[str]:
        if not self.source.images:
            return []
        paths = images.shuffled(self._evaluation or self.documents, self.job.seed)
        return [str(path) for path in paths[: len(self.held_out)]]

    @cached_property
    def sample(self) -> Tensor:
        """One row of tokens or one image, as any runtime takes it."""
        rows = self.held_out
        if self.source.images:
            return rows[:1].float()
        if self.teacher.spec.causal:
            return rows[:1].long()
        return rows[:1, 0, rows[0, 1] >= 0].long()  # RoBERTa gives padding tokens no position.

    @cached_property
    def timed_batch(self) -> Tensor:
        spec, context = self.teacher.spec, self.job.context or 1
        tokens = 256 if self.device.type == "cpu" else 4096 if spec.causal else 32768
        row = self.sample if spec.patch else self.sample.repeat(1, context)[:, :context]
        return torch.cat([row] * max(1, tokens // context))

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.teacher.spec, self.timed_batch)

    def student(self, target: Target, schedule: Schedule) -> GaugeLasso:
        """A copy of the original to compact, once every check that needs no training has passed."""
        # The lasso comes before the rows, so that a budget out of reach is refused before any tokenising.
        sensitivity = distillation_sensitivity(lambda step: self.batches(step))
        repair = self._refit if self.job.refit else None
        timer = self.stopwatch if target.speedup else None
        lasso = GaugeLasso(
            self._near_copy(), target, schedule, sensitivity=sensitivity, repair=repair, timer=timer
        )
        self.warnings()
        mismatch, name = difference(self.teacher, self.source.model, self.sample), self.job.model
        require(math.isfinite(mismatch), f"{name} gives outputs that are not finite; its weights are damaged")
        require(mismatch <= TOLERANCE, f"{name} is not supported: it computes something its family does not")
        return lasso

    @torch.no_grad()
    def _near_copy(self) -> Transformer:
        """An exact copy can have no gradient at all, and Adam would then start cold after the warm-up."""
        model, generator = (
            copy.deepcopy(self.teacher),
            torch.Generator(self.device).manual_seed(self.job.seed),
        )
        for weight in model.blocks.parameters():
            weight.mul_(torch.empty_like(weight).normal_(1, NUDGE, generator=generator))
        return model

    def _refit(self, before: Transformer, after: Transformer, stream_kept: list[int] | None) -> None:
        rows = packing.Batches(self._split[0], max(1, refit.TOKENS // (self.job.context or 1)), self.job.seed)
        refit.refit(before, after, stream_kept, rows(0))

    def data(self) -> dict[str, int]:
        read = self.documents
        return {"kept": len(read.items), "files": read.files, "empty": read.empty, "repeated": read.repeated}

    def digest(self) -> str:
        return _digest(self.documents)

    def evaluation_digest(self) -> str | None:
        return _digest(self._evaluation) if self._evaluation else None

    def evaluation(self) -> dict[str, Any]:
        rows, spec = self.held_out, self.teacher.spec
        return {
            "separate": self._evaluation is not None,
            "digest": self.evaluation_digest(),
            "count": rows[:, 1:].numel() if spec.causal else int((positions_in(rows, spec) == 0).sum()),
            "unit": "tokens" if spec.causal else "images" if spec.patch else "texts",
        }

    def warnings(self) -> list[str]:
        """Raises if the job has a gate that its evaluation data cannot decide."""
        evaluation = self.evaluation()
        seen = [f"{self._seen:,} of --eval-data's records are also in --data, and were left out of it"]
        found = check_evidence(evaluation["count"], evaluation["unit"], gated=self.job.gated)
        own = ["the model was judged on text that the original wrote; give --eval-data to judge it on yours"]
        return found + seen * bool(self._seen) + own * (not self.documents.items and not self._evaluation)


def _digest(documents: Documents) -> str:
    digest = hashlib.sha256()
    for item in documents.items:
        text = item if isinstance(item, str) else "\1".join(item)
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()

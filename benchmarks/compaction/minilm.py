"""all-MiniLM-L6-v2 at half the FMA: the whole command, against Torch-Pruning with the same fine-tuning."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from benchmarks.compaction import datasets, pretrained
from benchmarks.compaction.harness import Options, Result, Tasks, describe, finish, plain
from gaugelasso import GaugeLasso, Job, Target, Transformer, from_transformers, load, save
from gaugelasso.export.writer import run
from gaugelasso.method.distillation import distillation_loss
from gaugelasso.model.source import Source, open_source
from gaugelasso.options import VOCABULARY_PACE
from gaugelasso.report.measures import as_graph, latencies_ms, serving_copy

CONTEXT, STEPS, KEPT = 128, 4000, 0.5


def rows_a_batch(options: Options) -> int:
    return 64 if options.device == "cuda" else 4


def job(options: Options, name: str, steps: int = STEPS, **settings: Any) -> Job:
    return pretrained.job(options, "minilm", name, steps=steps, batch_size=rows_a_batch(options), **settings)


def compacted(options: Options, name: str, **settings: Any) -> Result:
    halved = job(options, name, target_fma=KEPT, **settings)
    return pretrained.with_int8(partial(pretrained.confirmed, options), halved)


def frozen_vocabulary(options: Options, name: str) -> Result:
    inputs = pretrained.inputs_of(job(options, name, target_fma=KEPT))
    lasso = pretrained.rescheduled(inputs, vocabulary_pace=0)
    return describe(lasso, **pretrained.judged(lasso.model, inputs))


def _pruned(source: Source, options: Options, *, importance: str, heads: int, spread: str) -> Any:
    """Removes `heads` of the 12 in each layer, then the FFN units that bring the FMA down to the budget."""
    import torch_pruning as tp

    model = copy.deepcopy(source.model).to(options.device)
    model.pooler = None
    layers, budget = model.encoder.layer, KEPT * from_transformers(model).spec.fma(CONTEXT)
    texts = datasets.english(options.data)[: 16 * rows_a_batch(options)]

    def prune(roots: list[torch.nn.Module], **settings: Any) -> None:
        model.zero_grad()
        # The distillation gradient is zero at the original, so Taylor gets the embedding's sensitivity.
        for start in range(0, len(texts), 16):
            batch = source.tokenizer(texts[start : start + 16], padding=True, return_tensors="pt").to(
                options.device
            )
            pooled = F.normalize((model(**batch)[0] * batch["attention_mask"][..., None]).sum(1), dim=-1)
            (pooled * torch.randn_like(pooled)).sum().backward()
        ranking = {
            "taylor": tp.importance.GroupTaylorImportance,
            "magnitude": tp.importance.GroupMagnitudeImportance,
        }
        others = [layer.output.dense for layer in layers] + [layer.attention.output.dense for layer in layers]
        candidates = [
            m for layer in layers for m in (layer.intermediate.dense, *layer.attention.self.children())
        ]
        tp.pruner.BasePruner(
            model,
            batch["input_ids"][:1],
            importance=ranking[importance](**({"normalizer": None} if importance == "taylor" else {})),
            ignored_layers=others
            + [m for m in candidates if isinstance(m, torch.nn.Linear) and m not in roots],
            output_transform=lambda output: output[0],
            **settings,
        ).step()

    torch.manual_seed(0)
    if heads:
        attention = [layer.attention.self for layer in layers]
        projections = [m for block in attention for m in (block.query, block.key, block.value)]
        settings = {
            "prune_num_heads": True,
            "prune_head_dims": False,
            "head_pruning_ratio": (heads - 0.01) / 12,
        }
        prune(projections, num_heads=dict.fromkeys(projections, 12), pruning_ratio=heads / 12, **settings)
    spec = from_transformers(model).spec
    excess = (spec.fma(CONTEXT) - budget) / (2 * spec.width * sum(layer.ffn for layer in spec.layers))
    prune(
        [layer.intermediate.dense for layer in layers],
        pruning_ratio=excess - 0.008,
        global_pruning=spread == "global",
        round_to=32,
    )
    return model


def torch_pruning(options: Options, name: str, pace: float = 1, **how: Any) -> Result:
    """`pace` multiplies the command's learning rate."""
    inputs = pretrained.inputs_of(job(options, name))
    student = from_transformers(_pruned(inputs.source, options, **how))
    straight_after = pretrained.judged(student, inputs)["cosine"]
    schedule = replace(
        plain(inputs.job.steps, pace * inputs.job.learning_rate), vocabulary_pace=VOCABULARY_PACE
    )
    lasso = GaugeLasso(student, Target(context=CONTEXT), schedule)
    finish(lasso, distillation_loss(inputs.teacher), inputs.batches)
    save(student, inputs.job.out)
    return describe(
        lasso,
        **pretrained.judged(student, inputs),
        cosine_before_tuning=straight_after,
        fma_kept=lasso.fma / inputs.teacher.spec.fma(CONTEXT),
    )


def tasks(options: Options) -> Tasks:
    """The peer gets several tries, so that it does not lose for want of tuning."""
    taylor = partial(torch_pruning, importance="taylor", spread="global")
    routes = {
        "gaugelasso": compacted,
        "refit": partial(compacted, refit=True),
        "longer": partial(compacted, steps=5 * STEPS),
        "frozen-vocabulary": frozen_vocabulary,
        "int8": lambda options, name: pretrained.converted(job(options, name), "onnx-int8"),
        "taylor-4-heads": partial(taylor, heads=4),
        "taylor-4-heads-slower": partial(taylor, pace=0.3, heads=4),
        "taylor-6-heads": partial(taylor, heads=6),
        "magnitude": partial(torch_pruning, importance="magnitude", heads=4, spread="uniform"),
    }
    return {name: partial(route, options, name) for name, route in routes.items()}


def latency(options: Options) -> Result:
    """Every model that `tasks` left, in turns, with nothing else on the device."""
    device, original = torch.device(options.device), open_source(options.model("minilm")).model
    models = {"original-transformers": original, "original-native": from_transformers(original)}
    for folder in sorted(path.parent for path in options.out.glob("models/minilm.*/gaugelasso.json")):
        models[folder.name.partition(".")[2]] = load(folder)
    models = {name: serving_copy(model, device) for name, model in models.items()}
    native = {name: partial(run, model) for name, model in models.items() if isinstance(model, Transformer)}
    result = {}
    for count in (1, 256, 2048) if options.device == "cuda" else (1, 16):
        tokens = torch.randint(original.config.vocab_size, (count, CONTEXT), device=device)
        calls = {name: partial(run, model, tokens) for name, model in models.items()}
        result[f"{count}x{CONTEXT}"] = latencies_ms(
            calls, device, seconds=0.4 if options.device == "cuda" else 20 * min(1, options.scale)
        )
        if options.device == "cuda":
            graphs = {name: as_graph(call, tokens) for name, call in native.items()}
            result[f"{count}x{CONTEXT}, as a graph"] = latencies_ms(graphs, device, seconds=0.4)
    return result

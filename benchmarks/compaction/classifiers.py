"""A sentiment classifier, an entity tagger and a reranker at half the FMA, beside int8."""

from functools import partial

from benchmarks.compaction import pretrained
from benchmarks.compaction.harness import Options, Tasks

STEPS, KEPT = 4000, 0.5


def tasks(options: Options) -> Tasks:
    found = {}
    pairs = {"data": options.text("pairs.jsonl"), "eval_data": options.text("fresh-pairs.jsonl")}
    for model, data in (("sst2", {}), ("ner", {}), ("reranker", pairs)):
        job = partial(pretrained.job, options, model, steps=STEPS, target_fma=KEPT, **data)
        route = pretrained.compacted if data else partial(pretrained.confirmed, options)
        found[model] = partial(pretrained.with_int8, route, job("gaugelasso", refit=True))
        found[f"{model}-int8"] = partial(pretrained.converted, job("int8"), "onnx-int8")
    return found

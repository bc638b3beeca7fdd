"""A sentiment classifier, an entity tagger and a reranker at half the FMA, beside int8."""

from functools import partial

from benchmarks.compaction import pretrained
from benchmarks.compaction.harness import Options, Result, Tasks
from gaugelasso import Job

STEPS, KEPT = 4000, 0.5


def _compacted(job: Job) -> Result:
    return pretrained.compacted(job) | {"int8": pretrained.converted(job, "onnx-int8", export=True)}


def tasks(options: Options) -> Tasks:
    found = {}
    pairs = {"data": options.text("pairs.jsonl"), "eval_data": options.text("fresh-pairs.jsonl")}
    for model, data in (("sst2", {}), ("ner", {}), ("reranker", pairs)):
        job = partial(pretrained.job, options, model, steps=STEPS, target_fma=KEPT, **data)
        found[model] = partial(_compacted, job("gaugelasso", refit=True))
        found[f"{model}-int8"] = partial(pretrained.converted, job("int8"), "onnx-int8")
    return found

"""How near `--target-speedup` lands, alone on the device, and what ONNX Runtime gains on one CPU thread."""

from functools import partial

from benchmarks.compaction import minilm, pretrained, smollm
from benchmarks.compaction.harness import Options, Result, Tasks
from gaugelasso import Job


def _stacked(options: Options, job: Job) -> Result:
    result = pretrained.confirmed(options, job)
    forms = ("onnx", "onnx-int8") * (result.get("status") == "ok")
    return result | {form: pretrained.converted(job, form, export=True) for form in forms}


def tasks(options: Options) -> Tasks:
    return {
        "minilm-1.5": partial(_stacked, options, minilm.job(options, "1.5", target_speedup=1.5)),
        "minilm-onnx": partial(pretrained.converted, minilm.job(options, "onnx"), "onnx"),
        "minilm-onnx-int8": partial(pretrained.converted, minilm.job(options, "onnx-int8"), "onnx-int8"),
        "smollm-1.2": partial(pretrained.compacted, smollm.job(options, "1.2", target_speedup=1.2)),
    }

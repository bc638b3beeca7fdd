"""Tokens a second in vLLM, for the original SmolLM2-135M and for what the `smollm` benchmark made of it."""

import os
import random
import statistics
import time
from functools import partial

from benchmarks.compaction import pretrained, smollm
from benchmarks.compaction.harness import Options, Result, Tasks

REQUESTS, TOKENS, ROUNDS = 512, 128, 3
CACHE_BYTES = 2**32
"""Room for all the requests at once."""
EXPORTS = ("fp8", "int8", "stock", "stock-fp8", f"gaugelasso-{smollm.ABLATED}")


def _throughput(options: Options, model: str) -> Result:
    """All requests arrive at once. Each has a random prompt of its own, and an answer of the same length."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    gpu, length = options.device == "cuda", max(4, min(TOKENS, options.steps(TOKENS)))
    memory = {"kv_cache_memory_bytes": CACHE_BYTES if gpu else 2**29, "gpu_memory_utilization": 0.1}
    engine = vllm.LLM(model, dtype="bfloat16", max_model_len=2 * length, enforce_eager=not gpu, **memory)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
    tokens, rates = range(engine.model_config.get_vocab_size()), []
    for round_ in range(1 + ROUNDS):
        choose = random.Random(round_).choices
        prompts = [{"prompt_token_ids": choose(tokens, k=length)} for _ in range(options.steps(REQUESTS))]
        start = time.perf_counter()
        answers = engine.generate(prompts, sampling, use_tqdm=False)
        rates.append(sum(len(each.outputs[0].token_ids) for each in answers) / (time.perf_counter() - start))
    return {"vllm": vllm.__version__, "tokens_a_second": statistics.median(rates[1:]), "rounds": rates[1:]}


def tasks(options: Options) -> Tasks:
    """vLLM has no fp8 kernels for a CPU."""
    names = [name for name in EXPORTS if options.device == "cuda" or "fp8" not in name]
    folders = {name: str(pretrained.folder(options, f"smollm.{name}")) for name in names}
    models = {"original": options.model("smollm")} | folders
    return {name: partial(_throughput, options, model) for name, model in models.items()}

"""Exports in the runtimes that people serve with. They run on a CPU too, given a CPU build of vLLM."""

import contextlib
import gc
import json

import pytest
import torch
import transformers

from gaugelasso import Conversion, GaugeLasso, Schedule, Target, convert, from_transformers, load
from gaugelasso.export.writer import export
from gaugelasso.model.source import open_source
from gaugelasso.model.spec import AxisId
from tests.gaugelasso import tiny
from tests.gpu.support import need_module

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

GPU = torch.cuda.is_available()
SCHEDULE = Schedule(learn_steps=1, pressure_steps=1, recover_steps=1, learning_rate=1e-3)
# vLLM's kernels take no head below 32.
SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "max_position_embeddings": 66}
UNEVEN = {
    AxisId("heads", 0): [1],
    AxisId("heads", 1): [],
    AxisId("qk", 3): [0, 2, 5, 7],
    AxisId("vo", 0): list(range(24)),
    AxisId("ffn", 0): [],
    AxisId("ffn", 3): list(range(16)),
}
TEXTS = ["w1 w2", "w3 w4 w5 w6", " ".join(f"w{number}" for number in range(20))]
TEMPLATE = "{% for m in messages %}w40 {{ m.content }} {% endfor %}w41"
SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"


def exported(folder, family, kind, files=None, **changes):
    """The export of a tiny model that has lost a layer and some of its widths, and that model."""
    original = folder / "original"
    sizes = SIZES | ({"head_dim": 32} if "head_dim" in tiny.FAMILIES[family][1] else {})
    model = tiny.pretrained(family, **sizes | changes)
    for matrix in (each for each in model.parameters() if each.ndim == 2):
        matrix.data *= 0.4  # At this width, larger weights make attention so sharp that rounding decides it.
    model.save_pretrained(original)
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    chat = {"chat_template": TEMPLATE} if model.can_generate() else {}
    tiny.tokenizer(model_input_names=inputs, **chat).save_pretrained(original)
    for name, content in (files or {}).items():
        (original / name).parent.mkdir(exist_ok=True)
        (original / name).write_text(json.dumps(content))
    source = open_source(str(original))
    lasso = GaugeLasso(from_transformers(source.model, pooling=source.pooling), Target(context=12), SCHEDULE)
    kept = dict(UNEVEN) if kind == "native" else {AxisId("ffn"): list(range(32))}
    if family == "qwen3":  # Its QK dimensions are no axis.
        kept.pop(AxisId("qk", 3), None)
    if lasso.model.spec.rms_norm:
        kept |= {AxisId("residual"): list(range(96))} | ({} if kind == "native" else {AxisId("heads"): [0]})
    lasso.cut(kept)
    lasso.drop_layers([2])
    export(lasso.model, source, kind, folder / kind, tiny.tokens())
    return str(folder / kind), lasso.model.requires_grad_(False)


def sentence_files(pooling):
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modes = {f"pooling_mode_{mode}": mode.startswith(pooling) for mode in ("cls_token", "mean_tokens")}
    return {
        "modules.json": [
            {"idx": n, "name": str(n), "type": f"sentence_transformers.models.{kind}", "path": path}
            for n, (kind, path) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 128} | modes,
        "config_sentence_transformers.json": {"prompts": {"query": "w7 w8 "}},
        "sentence_bert_config.json": {"max_seq_length": 48, "do_lower_case": False},
    }


def row(*texts):
    return torch.tensor([tiny.tokenizer().encode(*texts)])


def embeddings(model, prompt=""):
    return torch.cat([model.embed(row(prompt + text)) for text in TEXTS])


def scores(model):
    batch = tiny.tokenizer()(
        [("w9", text) for text in TEXTS], padding=True, return_token_type_ids=True, return_tensors="pt"
    )
    return model(batch.input_ids, batch.attention_mask, types=batch.token_type_ids)[:, 0].sigmoid()


def near(got, wanted, within=0.02):
    torch.testing.assert_close(torch.as_tensor(got).float().cpu(), wanted, atol=within, rtol=0)


@pytest.fixture
def engine(monkeypatch):
    """One engine at a time, in this process. Only a GPU's is compiled, unless a test asks."""
    need_module("vllm")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.platforms import current_platform

    # vLLM keeps one pool for a process's graphs, and PyTorch cannot use it again once they have gone.
    monkeypatch.setattr(type(current_platform), "_global_graph_pool", None)

    def start(folder, **options):
        memory = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.01 if GPU else 0.05}
        usual = {"dtype": "float16" if GPU else "float32", "enforce_eager": not GPU, "max_num_seqs": 4}
        return vllm.LLM(folder, **memory | usual | options)

    yield start
    torch.set_default_dtype(torch.float32)  # An engine that is refused leaves its own.
    gc.collect()
    torch._dynamo.reset()
    with contextlib.suppress(RuntimeError):  # A CPU build cannot empty a GPU's cache.
        cleanup_dist_env_and_memory()


def check_chat(llm, model, within=0.03):
    """Each token's chance is the model's own, after a prompt that the chat template wrote."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=1, seed=0, max_tokens=20, ignore_eos=True, logprobs=0)
    answers = llm.chat([[{"role": "user", "content": text}] for text in TEXTS], sampling)
    for text, answer in zip(TEXTS, answers, strict=True):
        prompt, (output,) = answer.prompt_token_ids, answer.outputs
        assert prompt == row(f"w40 {text} w41")[0, 1:-1].tolist()
        logs = model(torch.tensor([[*prompt, *output.token_ids]]))[0, len(prompt) - 1 : -1].log_softmax(-1)
        got = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
        near(got, logs[range(20), list(output.token_ids)], within)


@pytest.mark.parametrize(
    ("family", "kind"),
    [(family, kind) for family in ("llama", "mistral", "qwen3", "gpt2") for kind in ("native", "stock")],
)
def test_vllm_chats_with_an_export(engine, tmp_path, family, kind):
    folder, model = exported(tmp_path, family, kind)
    check_chat(engine(folder), model)


def test_vllm_compiles_a_native_export(engine, tmp_path):
    folder, model = exported(tmp_path, "llama", "native")
    check_chat(engine(folder, enforce_eager=False), model)


@pytest.mark.parametrize("form", ["int8", "fp8"][: 1 + GPU])
def test_vllm_chats_with_a_stock_export_in_8_bits(engine, tmp_path, text, form):
    folder, model = exported(tmp_path, "llama", "stock")
    original = str(tmp_path / "original")
    convert(Conversion(model=folder, original=original, to=form, eval_data=text, out=tmp_path / form))
    check_chat(engine(str(tmp_path / form), dtype="bfloat16"), model, within=0.15 if form == "int8" else 0.5)


@pytest.mark.parametrize(
    ("family", "kind", "pooling"),
    [
        ("bert", "stock", "mean"),
        ("bert", "native", "cls"),
        ("roberta", "native", "mean"),
        ("modernbert", "native", "mean"),
    ],
)
def test_vllm_embeds_with_the_originals_pooling(engine, tmp_path, family, kind, pooling):
    folder, model = exported(tmp_path, family, kind, sentence_files(pooling))
    near([each.outputs.embedding for each in engine(folder).embed(TEXTS)], embeddings(model), 0.002)


@pytest.mark.parametrize("kind", ["native", "stock"])
def test_vllm_reranks(engine, tmp_path, kind):
    folder, model = exported(tmp_path, "bert", kind, head=SEQUENCE, num_labels=1)
    near([each.outputs.score for each in engine(folder).score("w9", TEXTS)], scores(model), 0.002)


def test_vllm_labels_texts(engine, tmp_path):
    folder, model = exported(tmp_path, "distilbert", "native", head=SEQUENCE, num_labels=3)
    wanted = torch.cat([model(row(text)) for text in TEXTS]).softmax(-1)
    near([each.outputs.probs for each in engine(folder).classify(TEXTS)], wanted, 0.002)


def test_vllm_labels_tokens(engine, tmp_path):
    folder, model = exported(tmp_path, "bert", "native", head=TOKEN, num_labels=3)
    for text, each in zip(TEXTS, engine(folder).encode(TEXTS, pooling_task="token_classify"), strict=True):
        near(each.outputs.data, model(row(text))[0].softmax(-1), 0.005)


def test_vllm_refuses_a_native_export_that_it_would_get_wrong(engine, tmp_path):
    with pytest.raises(ValueError, match="relative biases"):
        engine(exported(tmp_path, "mpnet", "native")[0])


@pytest.mark.parametrize("kind", ["native", "stock"])
def test_sentence_transformers_keeps_the_pooling_and_the_prompts(tmp_path, kind):
    need_module("sentence_transformers")
    from sentence_transformers import CrossEncoder, SentenceTransformer

    for family, pooling in (("bert", "cls"), ("mpnet", "mean"), ("modernbert", "mean")):
        folder, model = exported(tmp_path / family, family, kind, sentence_files(pooling))
        opened = SentenceTransformer(folder, device="cpu")
        near(opened.encode(TEXTS, prompt_name="query"), embeddings(model, "w7 w8 "), 1e-5)
        assert opened.max_seq_length == 48
    folder, model = exported(tmp_path / "reranker", "bert", kind, head=SEQUENCE, num_labels=1)
    near(CrossEncoder(folder, device="cpu").predict([("w9", text) for text in TEXTS]), scores(model), 1e-5)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(tiny.sentences()))
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("family", "head"),
    [("roberta", "Model"), ("mpnet", "Model"), ("modernbert", TOKEN), ("distilbert", SEQUENCE)],
)
def test_onnx_runtime_computes_a_native_export_at_any_size(tmp_path, text, family, head):
    need_module("onnxscript")
    import onnxruntime

    folder, _ = exported(tmp_path, family, "native", head=head)
    out, original = tmp_path / "onnx", str(tmp_path / "original")
    convert(Conversion(model=folder, original=original, to="onnx", eval_data=text, out=out, context=32))
    session = onnxruntime.InferenceSession(out / "model.onnx", providers=["CPUExecutionProvider"])
    for texts in (TEXTS, [""], ["w1 " * 60]):
        batch = transformers.AutoTokenizer.from_pretrained(out)(texts, padding=True, return_tensors="pt")
        (got,) = session.run(None, {name: values.numpy() for name, values in batch.items()})
        real = batch.attention_mask.bool() if head != SEQUENCE else slice(None)
        near(torch.from_numpy(got)[real], load(folder)(batch.input_ids, batch.attention_mask)[real], 1e-4)


def test_onnx_runtime_labels_images(tmp_path):
    need_module("onnxscript")
    from PIL import Image

    tiny.pretrained("vit", "ForImageClassification", num_labels=3).save_pretrained(tmp_path / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 12, "width": 12}}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(settings))
    for number, pixels in enumerate(torch.randint(256, (20, 12, 12, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(tmp_path / f"{number}.png")
    images = sorted(tmp_path.glob("*.png"))
    report = convert(
        Conversion(model=str(tmp_path / "vit"), to="onnx", eval_data=images, out=tmp_path / "onnx")
    )
    assert (report["after"]["labels_kept"], report["evaluation"]["count"]) == (1, 20)
    assert report["loss_increase"] < 1e-4

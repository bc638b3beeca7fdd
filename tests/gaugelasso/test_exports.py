"""Exports as transformers opens them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from gaugelasso import GaugeLasso, Schedule, Target, from_transformers, load
from gaugelasso.export.writer import export
from gaugelasso.model.source import open_source
from gaugelasso.model.spec import AxisId
from tests.gaugelasso import tiny
from tests.gaugelasso.runs import ALONE

SCHEDULE = Schedule(learn_steps=1, pressure_steps=1, recover_steps=1, learning_rate=1e-3)
UNEVEN = {AxisId("heads", 0): [], AxisId("qk", 1): [0, 2], AxisId("ffn", 1): list(range(9))}


def exported(model, out, kind="native"):
    source = open_source(model)
    lasso = GaugeLasso(from_transformers(source.model, pooling=source.pooling), Target(context=12), SCHEDULE)
    lasso.cut(UNEVEN if kind == "native" else {AxisId("ffn"): list(range(8))})
    export(lasso.model, source, kind, out, tiny.tokens())
    return out


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_transformers_generates_from_a_native_export_in_a_padded_batch(tmp_path, out, family):
    exported(tiny.saved(family, tmp_path / "model"), out)
    opened, ours, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(out),
        load(out),
        tiny.tokens(2, 6),
    )
    mask = torch.arange(6) >= torch.tensor([[0], [2]])
    options = {"attention_mask": mask.long(), "max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    got = opened.generate(tokens, **options)
    for row, skipped in zip(got, (0, 2), strict=True):
        assert torch.equal(ours(row[None, skipped:-1])[0, -6:].argmax(-1), row[-6:])
    beams = [opened.generate(tokens, num_beams=2, use_cache=cached, **options) for cached in (True, False)]
    assert torch.equal(*beams)
    loss = torch.nn.functional.cross_entropy(ours(tokens)[:, :-1].mT, tokens[:, 1:])
    torch.testing.assert_close(opened(tokens, labels=tokens).loss, loss)


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_auto_model_gives_a_native_encoders_hidden_states(tmp_path, out, family):
    exported(tiny.saved(family, tmp_path / "model"), out)
    got = transformers.AutoModel.from_pretrained(out)(tiny.tokens()).last_hidden_state
    torch.testing.assert_close(got, load(out)(tiny.tokens()))


def test_a_pipeline_gives_a_native_classifiers_own_labels(tmp_path, out):
    labels = {0: "low", 1: "high", 2: "odd"}
    exported(
        tiny.saved("distilbert", tmp_path / "model", head="ForSequenceClassification", id2label=labels), out
    )
    chances = load(out)(torch.tensor([tiny.tokenizer().encode("w1 w2")])).softmax(-1)[0]
    (got,) = transformers.pipeline("text-classification", str(out), device="cpu")("w1 w2")
    assert got == {"label": labels[int(chances.argmax())], "score": pytest.approx(chances.max().item())}


def test_importing_gaugelasso_alone_is_enough_and_loads_no_pytorch(llama, out):
    program = (
        "import sys, gaugelasso; assert not {'torch', 'transformers'} & set(sys.modules);"
        "import transformers;"
        "print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])).__name__)"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", program, exported(llama, out)], env=ALONE, text=True
    )
    assert said == "GaugeLassoForCausalLM\n"


@pytest.mark.parametrize("kind", ["native", "stock"])
def test_an_export_keeps_its_pooling_prompts_and_chat_template(tmp_path, out, kind):
    model = Path(tiny.saved("bert", tmp_path / "model"))
    tiny.tokenizer(chat_template="{{ messages[0].content }}!").save_pretrained(model)
    modules = [{"path": "", "type": "x.Transformer"}, {"path": "1_Pooling", "type": "x.Pooling"}]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode_cls_token": True, "word_embedding_dimension": 32},
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}, "default_prompt_name": "query"},
        "sentence_bert_config.json": {"max_seq_length": 20},
    }
    (model / "1_Pooling").mkdir()
    for name, content in files.items():
        (model / name).write_text(json.dumps(content))
    exported(str(model), out, kind)
    assert {name: json.loads((out / name).read_text()) for name in files} == files
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"


def test_a_native_export_is_not_compacted_again(command, llama, tmp_path):
    code, said = command(str(exported(llama, tmp_path / "native")))
    assert (code, "start from the original" in said) == (2, True)


def test_the_original_runs_its_own_layers_and_no_kernel_from_the_hub(tmp_path):
    assert not open_source(tiny.saved("llama", tmp_path / "model")).model.use_kernels

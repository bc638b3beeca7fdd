import csv
import gzip
import io
import json
from functools import partial

import pyarrow
import pytest
import torch
from pyarrow import parquet

from gaugelasso import from_transformers
from gaugelasso.data import formats
from gaugelasso.data import rows as data
from gaugelasso.data.documents import read_documents
from gaugelasso.errors import InputError
from gaugelasso.report.quality import compare
from tests.gaugelasso import tiny

TEXTS = ["naïve café", 'a "b"\u2028c', "007"]
LINES = "\n".join(TEXTS)
RECORDS = "\n".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS)


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents([tmp_path / name], **options).items


@pytest.mark.parametrize(("name", "content"), [("a.txt", LINES), ("a.JSONL", RECORDS), ("records", RECORDS)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n"])
def test_files_read_the_same_however_they_were_saved(tmp_path, name, content, encoding, ending):
    assert read(tmp_path, name, f"\n{content}\n".replace("\n", ending).encode(encoding)) == TEXTS


CELLS = [*TEXTS, "one, two; three\tfour", "two\nlines"]


def as_table(delimiter, header="text"):
    file = io.StringIO()
    rows = [["id", header, "label"], *([number, text, "x"] for number, text in enumerate(CELLS))]
    csv.writer(file, delimiter=delimiter).writerows(rows)
    return file.getvalue()


def as_parquet(texts):
    file = io.BytesIO()
    parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": texts}), file)
    return file.getvalue()


FORMS = {
    "commas.csv": as_table(","),
    "semicolons.CSV": as_table(";", " Text ").encode("utf-8-sig"),
    "tabs.tsv": as_table("\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(as_table(",").encode()),
    "array.json": json.dumps([{"text": text} for text in CELLS], indent=2),
    "strings.json": json.dumps(CELLS),
    "packed.jsonl.gz": gzip.compress("\n".join(json.dumps({"text": text}) for text in CELLS).encode()),
    "table.parquet": as_parquet(CELLS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_text_column_alone(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == CELLS


def test_tables_that_were_written_without_quoting_keep_their_quotes_and_commas(tmp_path):
    assert read(tmp_path, "a.tsv", 'id\ttext\n1\t"Go," he said\n2\t"a\n') == ['"Go," he said', '"a']
    assert read(tmp_path, "a.csv", "text\none, two\n") == ["one, two"]


@pytest.mark.parametrize("name", ["commas.csv", "array.json", "table.parquet", "a.txt"])
def test_a_field_that_is_not_there_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="no field 'body'"):
        read(tmp_path, name, FORMS.get(name, LINES), field="body")


def test_a_folder_and_further_files_are_read_together_and_empty_records_are_counted(tmp_path):
    files = {
        "set/b.jsonl": '{"text": "b"}\n{"text": null}\n{"text": "a"}',
        "set/a/1.csv": "id,text\n1,a\n2,\n3",
        "set/README.md": "about",
        "set/.cache/c.txt": "hidden",
        "set/logo.png": "image",
        "more": "c",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    found = read_documents([tmp_path / "set", tmp_path / "more"])
    assert (found.items, found.files, found.empty, found.repeated) == (["a", "b", "c"], 3, 3, 1)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]},
        {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
        {
            "messages": [
                {"role": "user", "content": [{"text": "hi"}]},
                {"role": "assistant", "content": "yes"},
            ]
        },
    ],
)
def test_a_conversation_is_written_out_by_the_models_own_template(tmp_path, record):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    assert read(tmp_path, "a.jsonl", json.dumps(record)) == ["hi\nyes"]
    assert read(tmp_path, "a.jsonl", json.dumps(record), chat=partial(data.chat_text, tokenizer)) == [
        "<user>hi<assistant>yes"
    ]


def test_a_repeated_text_is_kept_once_so_that_it_cannot_be_both_trained_on_and_held_out(tmp_path):
    assert read(tmp_path, "a.txt", "x\ny\nx\n") == ["x", "y"]


def test_a_language_model_sees_text_with_its_line_breaks(tmp_path):
    assert read(tmp_path, "a.txt", "def f():\r\n\r\n    pass\r\n", passages=True) == ["def f():\n\n    pass"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", " \n\n", "is empty"),
        ("a.jsonl", '{"text": ""}', "is empty"),
        ("a.txt", "fine\ncafé".encode("latin-1"), "line 2: cannot be decoded"),
        ("a.gz", gzip.compress(b"text", mtime=0)[:-6], "cannot read the data file"),
        ("a.parquet", "text", "as Parquet"),
        ("a.csv", "id,body\n1,a", "it has: id, body"),
        ("a.csv", "id,text\n1,a\n2,b, c", "line 3: 3 cells under a header of 2"),
        ("a.csv", 'id,text\n1,"a\n2,b', "quotes are unbalanced"),
        ("a.txt", "id,text\n1,a", "ends in .csv"),
        ("a.json", '[{"text": "a"},\n{"text" "b"}]', "not JSON .*line 2"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "a role and a content"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: not JSON"),
        ("a.jsonl", '{"body": "a"}', "it has: body"),
        ("a.jsonl", '"a"\n{"text": 7}', "line 2: expected a string"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
    ],
)
def test_unusable_data_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "large.txt").open("wb") as file:
        file.truncate(formats.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 1 GiB"):
        read_documents([tmp_path / "large.txt"])


@pytest.mark.parametrize("name", ["a.txt.gz", "a.parquet"])
def test_the_limit_counts_what_a_file_unpacks_to(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_BYTES", 5000)
    content = as_parquet(["a" * 99] * 99) if name == "a.parquet" else gzip.compress(b"a" * 9999)
    assert len(content) < 5000
    with pytest.raises(InputError, match="larger than"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_packed_texts_are_judged_as_if_each_were_embedded_alone(family, pooling):
    texts, tokenizer = tiny.sentences(20), tiny.tokenizer()
    teacher, student = (from_transformers(tiny.pretrained(family), pooling=pooling) for _ in range(2))
    student.blocks[0].ffn.down.weight.data.zero_()
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    first, second = (model.embed(batch["input_ids"], batch["attention_mask"]) for model in (teacher, student))
    rows = data.encoder_rows(texts, tokenizer, context=32, enough=10**6, seed=0)
    assert len(rows) < len(texts) / 2
    assert compare(student, teacher, rows, tokenizer).after["cosine"] == pytest.approx(
        (first * second).sum(1).mean().item(), abs=1e-5
    )


def test_an_epoch_visits_each_row_once_in_an_order_fixed_by_the_seed():
    batches = data.Batches(torch.arange(12), 4, seed=3)
    later = batches(7)
    assert sorted(torch.cat([batches(step) for step in range(3)]).tolist()) == list(range(12))
    assert torch.equal(batches(7), later)


@pytest.mark.parametrize("seed", range(5))
def test_swapping_moves_words_and_nothing_else(seed):
    tokenizer = tiny.tokenizer()
    rows = data.encoder_rows(tiny.sentences(), tokenizer, context=32, enough=10**6, seed=seed)
    varied = data.swapped(rows, seed, special=tokenizer.all_special_ids)
    changed = varied[:, 0] != rows[:, 0]
    words = (rows[:, 1] >= 0) & ~torch.isin(rows[:, 0], torch.tensor(tokenizer.all_special_ids))
    assert torch.equal(varied[:, 1], rows[:, 1])
    assert torch.equal(varied[:, 0].flatten().sort().values, rows[:, 0].flatten().sort().values)
    assert not changed[~words].any()
    assert 0.15 < changed[words].float().mean() < 0.3


def test_the_first_pass_is_as_given_and_each_later_one_differs_and_can_be_resumed():
    def batches():
        return data.Batches(torch.zeros(4, dtype=torch.long), 4, 3, lambda rows, seed: rows + seed)

    going = batches()
    passes = [going(step)[0].item() for step in (0, 1, 2, 0)]
    assert (passes[0], passes[3], len(set(passes))) == (0, 0, 3)
    assert batches()(2)[0].item() == passes[2]

"""From files, as people save them, to rows and token ids."""

import bz2
import gzip
import json
import lzma
import pickle
import re
import shutil
import sys
import zipfile
from datetime import date
from decimal import Decimal

import pandas
import pyarrow
import pytest

import jobs
import model_hub
import tiny
from rankshift import InputError
from rankshift.chat.tokenizer import Tokenizer
from rankshift.config.inputs import DataConfig
from rankshift.data import json_rows
from rankshift.data.dataset import Reader
from rankshift.data.store import Shuffle
from rankshift.models.files import ModelFiles

CHAT = [{"role": "user", "content": "hi"}]
ROWS = [
    {"prompt": 'Größe, "café"; 5 €', "answer": "007"},
    {"prompt": "two\nlines", "answer": "NA"},
    {"prompt": "1/2", "answer": "1.50"},
]
CSV = 'prompt,answer\n"Größe, ""café""; 5 €",007\n"two\nlines",NA\n1/2,1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pandas.DataFrame(ROWS)


def entries(path, check=lambda *_: None, **settings):
    data = Reader(DataConfig(path=path, **settings)).read(check)
    return [data[index] for index in range(len(data))]


def rows(path, **settings):
    return [entry.row for entry in entries(path, **settings)]


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SAME_ROWS = {
    "clean.csv": CSV,
    "mark.CSV": "\ufeff" + CSV,
    "windows.csv": CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "unicode.txt": FRAME.to_csv(sep="\t", index=False).encode("utf-16"),
    "no mark.tsv": FRAME.to_csv(sep="\t", index=False).encode("utf-16-be"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(sep=";", index=False),
    "bars.csv": FRAME.to_csv(sep="|", index=False),
    "index.csv": FRAME.to_csv(),
    "title.csv": "Prompt\nExported on,Monday\n,\n" + CSV + ",\n  \n\n",
    "padded.csv": CSV.replace("prompt,", "prompt , ").replace('",', '", ').replace("2,", "2, "),
    "spare.csv": re.sub("(answer|007|NA|50)\n", "\\1,\n", CSV),
    "joined.csv": CSV.replace("1/2", "\ufeffprompt,answer\n1/2"),
    "reordered.csv": CSV.replace("1/2,1.50", "ANSWER,Prompt\n1.50,1/2"),
    "loose.csv": CSV.replace('",007', '" ,"007" '),
    "clean.jsonl": JSONL,
    "no extension": JSONL,
    "messy.jsonl": "\ufeff// mine\n" + JSONL.replace("}\n", "},\r\n \r{}\n"),
    "empty row.jsonl": JSONL + '{"prompt": null, "answer": null}',
    "wide.jsonl": JSONL.encode("utf-32"),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": FRAME.to_json(),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_file_gives_its_values_as_they_were_written(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_rows, "_CHUNK", 16)
    assert rows(save(tmp_path / name, SAME_ROWS[name])) == ROWS


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('prompt,"notes, misc"\n    return x,1\n', ["    return x"]),
        ("prompt\nA, prompt, b\nHi\nHo\n", ["A, prompt, b", "Hi", "Ho"]),
        ("prompt\nSum up:\nTotal\n", ["Sum up:", "Total"]),
        (" PROMPT ,Answer\nhi,1\n", ["hi"]),
        ('prompt\nOne, two; three\n"a\nb"\n', ["One, two; three", "a\nb"]),
        ('prompt\tanswer\n"Hi" she said\t1\n5" nail\t2\n', ['"Hi" she said', '5" nail']),
        (
            pandas.DataFrame({"prompt": [CHAT, json.dumps(CHAT), "[{x"]}).to_csv(),
            [CHAT, CHAT, "[{x"],
        ),
    ],
)
def test_a_table_gives_its_prompts(tmp_path, content, prompts):
    assert [entry.prompt for entry in entries(save(tmp_path / "a.csv", content))] == prompts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("What is 8 ÷ 2?", "mac_roman"),
        ("Kiek yra šeši kart penki? Atsakymą parašykite žodžiais.", "cp1257"),
        ("Wie groß ist die Hälfte?", "cp850"),
        ("二足す二はいくつですか", "euc_jp"),
        ("Да", "cp1251"),
        ("say café", "cp1252"),
    ],
)
def test_a_code_page_is_never_guessed_and_setting_one_leaves_unicode_files_alone(
    tmp_path, warnings, text, encoding
):
    def saved_in(each):
        return save(tmp_path / f"{each}.csv", f"prompt\n{text}\n".encode(each))

    with pytest.raises(InputError, match=r"is not text in utf-8\. Set data\.encoding"):
        rows(saved_in(encoding))
    paths = list(map(saved_in, [encoding, "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    assert rows(paths, encoding=encoding) == [{"prompt": text}] * 6
    assert not warnings


def test_values_keep_their_types_and_a_missing_one_is_none(tmp_path):
    lines = '{"prompt": "a\u2028", "n": 12345678901234567890123}\n'
    lines += '{"prompt": "b", "x": [1.0, "2020-01-02"]}'
    assert rows(save(tmp_path / "a.jsonl", lines)) == [
        {"prompt": "a\u2028", "n": 12345678901234567890123, "x": None},
        {"prompt": "b", "n": None, "x": [1.0, "2020-01-02"]},
    ]
    row = {"prompt": "a", "day": date(2020, 1, 2), "sum": Decimal("1.50"), "raw": b"\xff"}
    assert rows(save(tmp_path / "a.parquet", pandas.DataFrame([row]).to_parquet())) == [row]


@pytest.mark.parametrize("cell", ["16", "16.0"])
def test_a_table_can_give_a_row_its_own_limit(tmp_path, cell):
    path = save(tmp_path / "a.csv", f"prompt,Max_New_Tokens\na,{cell}\nb,\n")
    assert [entry.max_new_tokens for entry in entries(path)] == [16, None]


BIG, DEEP = "x" * 2**24, "[" * 100 + "]" * 100
REFUSED = {
    "comma.csv": ("prompt,answer\na,1\nb, c,2\n", "line 3: 3 cells, and the header has 2"),
    "short.csv": ('prompt,answer\n"a\nb",1\nc\n', "line 4: 1 cell, and the header has 2"),
    "open.csv": ('prompt,answer\n"a,1\nb,2\n', "line 2: a cell opens a quote"),
    "sums.csv": ("prompt,n\na,1\nTotal,1\n", "line 3: the last row looks like a spreadsheet's"),
    "twice.csv": ("prompt,a,a\n1,2,3\n", 'line 1: the header has two columns "a"'),
    "other.csv": ("question;answer\n1;2\n", 'line 2: no column "prompt" (found: question, answer)'),
    "mixed.csv": ("prompt\né\n".encode() + b"\xe9\n", "is not text in utf-8. Set data.encoding"),
    "lookalike.csv": (
        "My words\nquestion,answer\nA cue?,hint\nprompt,cue\nA sign?,mark\n",
        'line 4: a cell reads "prompt", but line 2 could be the header (found: question, answer)',
    ),
    "first.jsonl": (
        '{"promt": "a"}\n{"prompt": "b"}',
        'line 1: no column "prompt" (found: promt). Other rows have it.',
    ),
    "blank.jsonl.gz": (gzip.compress(b" " * 2**26, 1), "line 1: the row is over 16 MiB"),
    "one line.csv.gz": (gzip.compress(b"x" * 2**26, 1), "line 1: the row is over 16 MiB"),
    "header.csv": ("prompt,answer\n", "has no rows"),
    "nothing.jsonl": ("", "has no rows"),
    "cut.json": ('[{"prompt": "a"},\n', "line 2: the file ends before its array does"),
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": "b\n{"prompt": "c"}', "line 2: not JSON"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "cannot read"),
    "cut.parquet": (FRAME.to_parquet()[:-9], "cannot read"),
    "number.parquet": (pandas.DataFrame({"prompt": [1]}).to_parquet(), 'row 1: "prompt" must'),
    "big.jsonl": (f'{{"prompt": "a"}}\n{{"prompt": "{BIG}"}}', "line 2: the row is over 16 MiB"),
    "endless.jsonl": (f'{{"prompt": "{3 * BIG}', "line 1: the row is over 16 MiB"),
    "big.csv": (f"prompt\na\n{BIG}x", "line 3: the row is over 16 MiB"),
    "deep.jsonl": (f'{{"prompt": "a", "b": {DEEP}}}', "line 1: the row is nested over 100 deep"),
    "escaped.csv": ('prompt,a\n"say \\"hi\\" now","4"\n', "line 2: a quote inside a quoted cell"),
    "cut.csv": ('prompt,a\nq,"12', "line 2: a cell opens a quote"),
    "stray.tsv": ('prompt\ta\n"Stop\t1\nq\t2\nsize 5"\t3\n', "line 2: a cell opens a quote"),
    "deeper.jsonl": ('{"a": ' + "[" * 10**5, "line 1: the row is nested over 100 deep"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_or_broken_file_is_refused_with_its_name_and_line(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        rows(save(tmp_path / name, content))
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_globs_lists_and_archives(tmp_path):
    (folder := tmp_path / "mine [2]").mkdir()
    for number, row in enumerate(ROWS):
        save(folder / f"part-{number}.jsonl", json.dumps(row))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    assert rows(folder / "part-*.jsonl") == ROWS
    assert rows([tmp_path / "a.zip", folder / "part-0.jsonl"]) == [*ROWS, ROWS[0]]
    other_case = save(tmp_path / "b.csv", "Prompt,ANSWER\n1/2,1.50\n")
    assert rows([tmp_path / "a.zip", other_case], encoding="cp1252") == [*ROWS, ROWS[2]]
    with pytest.raises(InputError, match="no file matches"):
        rows(folder / "*.csv")


def test_hugging_face_datasets_by_folder(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "sums").mkdir()
    save(folder / "train.csv", CSV)
    save(folder / "test.csv", "prompt,answer\nheld out,1\n")
    assert rows(folder) == ROWS
    assert rows(folder, split="test") == [{"prompt": "held out", "answer": "1"}]
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert rows(tmp_path / "saved") == rows(tmp_path / "saved/train") == ROWS
    with pytest.raises(InputError, match=r'no split "test" \(found: train\)'):
        rows(tmp_path / "saved", split="test")


CARD = b"---\nconfigs:\n- {config_name: main, data_files: main/train.parquet}\n"
CARD += b"- {config_name: other, data_files: main/train.parquet}\n---\n"
READ = """
from rankshift.config.inputs import DataConfig
from rankshift.data.dataset import Reader
print(ascii(Reader(DataConfig(path="someone/words", subset="main")).read()[1].row))
"""


def test_a_dataset_of_the_hub_is_fetched_once_and_then_needs_no_network(tmp_path):
    with model_hub.serving({"README.md": CARD, "main/train.parquet": FRAME.to_parquet()}) as (
        url,
        asked,
    ):
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        for is_cached in (False, True):
            asked.clear()
            reader = jobs.start(sys.executable, "-c", READ, env=env | {"HF_HUB_OFFLINE": "0"})
            status, output = jobs.finish(reader)
            assert (status, output.splitlines()[-1]) == (0, ascii(ROWS[1])), output
            assert bool(asked) != is_cached
    no_subset = jobs.start(
        sys.executable, "-c", READ.replace(', subset="main"', ""), env=env | {"HF_HUB_OFFLINE": "1"}
    )
    assert "set data.subset" in jobs.finish(no_subset)[1].lower()


@pytest.fixture
def tokenizer(make_config, tiny_model):
    return lambda *overrides: Tokenizer(ModelFiles(tiny_model()), make_config(*overrides))


SYSTEM = {"system_prompt": "Be brief."}
PARTS = [{"type": "text", "text": "Name a "}, {"type": "text", "text": "fruit."}]


@pytest.mark.parametrize(
    ("prompt", "settings", "text"),
    [
        ("hi", {}, "<s>hi"),
        ("<s>hi", {}, "<s>hi"),
        ("hi", {"chat": True}, "<s>[user]hi[assistant]"),
        (CHAT, {}, "<s>[user]hi[assistant]"),
        ([{"role": "user", "content": PARTS}], {}, "<s>[user]Name a fruit.[assistant]"),
        ([*CHAT, {"role": "assistant", "tool_calls": []}], {}, "<s>[user]hi[assistant][assistant]"),
        ("hi", SYSTEM, "<s>Be brief.\n\nhi"),
        ("hi", SYSTEM | {"chat": True}, "<s>[system]Be brief.[user]hi[assistant]"),
        (CHAT, SYSTEM, "<s>[system]Be brief.[user]hi[assistant]"),
        (
            [{"role": "system", "content": "Own."}, *CHAT],
            SYSTEM,
            "<s>[system]Own.[user]hi[assistant]",
        ),
        (
            "hi",
            {"prompt_template": "{{ level }}: {{ prompt }} \\boxed{level}"},
            "<s>3: hi \\boxed{level}",
        ),
        (CHAT, {"prompt_template": "Say {{ prompt }}"}, "<s>[user]Say hi[assistant]"),
    ],
)
def test_a_prompt_gets_its_templates_and_one_bos(tokenizer, tmp_path, prompt, settings, text):
    path = save(tmp_path / "a.jsonl", json.dumps({"prompt": prompt, "level": 3}))
    (entry,) = entries(path, **settings)
    ids = tokenizer(f"data={json.dumps(settings)}").encode(entry.prompt)
    assert ids.count(tiny.BOS) == 1
    assert tiny.make_tokenizer().decode(ids) == text


def test_a_half_written_turn_is_continued_on_request_and_else_gets_a_warning(
    tokenizer, tmp_path, warnings
):
    chat = [*CHAT, {"role": "assistant", "content": "Well,"}]
    path = save(tmp_path / "a.jsonl", json.dumps({"prompt": chat}))
    entries(path, continue_final_message=True), entries(path)
    assert [("line 1" in w, "data.continue_final_message" in w) for w in warnings] == [(True, True)]
    ids = tokenizer("data.continue_final_message=true").encode(chat)
    assert tiny.make_tokenizer().decode(ids) == "<s>[user]hi[assistant]Well,"


@pytest.mark.parametrize("written", [lambda value: value, json.dumps])
def test_a_rows_own_tools_and_settings_reach_the_template(tokenizer, tmp_path, written):
    template = save(tmp_path / "own.jinja", "{{ tools[0].function.name }} {{ mood }}")
    row = {
        "tools": [{"type": "function", "function": {"name": "add"}}],
        "chat_template_kwargs": {"mood": "calm"},
    }
    ids = tokenizer(f"model.chat_template={template}").encode(
        CHAT, {k: written(row[k]) for k in row}
    )
    assert tiny.make_tokenizer().decode(ids) == "add calm"


def test_a_special_token_is_kept_on_request_and_else_noticed(make_config, tiny_model, tmp_path):
    folder, backend = (
        shutil.copytree(tiny_model("like_llama"), tmp_path / "m"),
        tiny.make_tokenizer(),
    )
    backend.add_tokens(["<think>"], special_tokens=True)
    backend.save_pretrained(folder)
    ids = backend.encode("<think>hm</s>", add_special_tokens=False)
    for keeps, text in ((False, "hm"), (True, "<think>hm")):
        own = Tokenizer(ModelFiles(folder), make_config(f"rollout.keep_special_tokens={keeps}"))
        assert (own.text_of(ids), own.strips(ids)) == (text, not keeps)


def test_a_template_takes_columns_that_only_some_rows_have(tmp_path):
    path = save(tmp_path / "a.jsonl", '{"q": "a"}\n{"q": "b", "hint": "c"}')
    found = entries(path, prompt_template="{{ q }}{% if hint %} ({{ hint }}){% endif %}")
    assert [entry.prompt for entry in found] == ["a", "b (c)"]
    with pytest.raises(InputError, match="Did you mean hint"):
        entries(path, prompt_template="{{ q }} {{ hints }}")


def test_an_empty_cell_that_the_template_uses_gets_a_warning_with_its_row(tmp_path, warnings):
    path = save(tmp_path / "a.csv", "q,unit\n5,kg\n7,\n")
    assert len(entries(path, prompt_template="{{ q }} in {{ unit }}")) == 2
    assert warnings == [f'{path}, line 3: "unit" is empty.']


def test_chats_from_pandas_parquet_give_the_ids_of_jsonl(tokenizer, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '!' if 'name' in m }}{% endfor %}"
    encode = tokenizer(f"model.chat_template={save(tmp_path / 'own.jinja', template)}").encode
    frame = pandas.DataFrame({"prompt": [CHAT, [CHAT[0] | {"name": "Al"}, *CHAT]]})
    for path in (
        save(tmp_path / "a.parquet", frame.to_parquet()),
        save(tmp_path / "a.jsonl", frame.to_json(orient="records", lines=True)),
    ):
        found = [tiny.make_tokenizer().decode(encode(entry.prompt)) for entry in entries(path)]
        assert found == ["hi", "hi!hi"]


def test_unfit_prompts_are_reported_by_row_and_dropped_only_on_request(
    make_config, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    settings = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 64}
    save(model / "config.json", json.dumps(settings))
    check = Tokenizer(ModelFiles(model), make_config("data.chat=true")).check
    prompts = ["fits", "x" * 500, "x" * 60, "", "ab" * 45, None, " "]
    path = save(tmp_path / "a.jsonl", "\n".join(json.dumps({"prompt": p}) for p in prompts))
    with pytest.raises(InputError) as caught:
        entries(path, check)
    assert str(caught.value) == (
        f"{path}, line 2: the prompt has 518 tokens, and the model takes 1 to 63; "
        "line 3: the prompt has 78 tokens, and the model takes 1 to 63; "
        "line 4: the prompt is empty; line 6: the prompt is empty. "
        "To leave such rows out, set data.drop_unfit=true."
    )
    assert [entry.number for entry in entries(path, check, drop_unfit=True)] == [0, 4]


def test_only_prompts_that_could_overflow_are_tokenised(tokenizer, monkeypatch):
    checker, encoded = tokenizer(), []
    checker.check(CHAT)
    monkeypatch.setattr(checker, "encode", lambda prompt, row=None: encoded.append(prompt) or [1])
    chats = [[{"role": "user", "content": "é" * count}] for count in (1, 100, 256)]
    for chat in chats:
        checker.check(chat)
    assert encoded == chats[-1:]


def test_what_ranks_are_sent_does_not_grow_with_the_rows(tmp_path):
    data = Reader(DataConfig(path=save(tmp_path / "a.jsonl", JSONL * 2000))).read()
    save(tmp_path / "a.jsonl", "changed")
    assert len(sent := pickle.dumps(data)) < 1000
    assert pickle.loads(sent)[5999].row == ROWS[2]


def test_data_wraps_around_and_each_pass_is_shuffled_by_the_seed():
    def order(seed=0, shuffle=True):
        return list(map(Shuffle(20, seed, shuffle).__getitem__, range(40)))

    shuffled = order()
    assert sorted(shuffled[:20]) == sorted(shuffled[20:]) == list(range(20))
    assert shuffled[:20] != shuffled[20:]
    assert order() == shuffled != order(seed=1)
    assert order(shuffle=False) == 2 * list(range(20))

"""From a file's rows to token ids."""

import json

import pytest

import tiny
from rankshift.config import DataConfig
from rankshift.models.tokenizer import Tokenizer
from rankshift.storage.prompts import Prompts, index_prompts

CHAT = [{"role": "user", "content": "hi"}]


def prompts(path, content, seed=0, **settings):
    path.write_bytes(content.encode())
    config = DataConfig(path=path, **settings)
    return Prompts(config, index_prompts(config), seed)


@pytest.mark.parametrize(
    ("prompt", "chat", "text"),
    [
        ("hi", False, "<s>hi"),
        ("<s>hi", False, "<s>hi"),
        ("hi", True, "<s>[user]hi[assistant]"),
        (CHAT, False, "<s>[user]hi[assistant]"),
    ],
)
def test_a_prompt_gets_one_bos(tiny_model, prompt, chat, text):
    ids = Tokenizer(tiny_model(), chat).encode(prompt)
    assert ids.count(tiny.BOS) == 1
    assert tiny.make_tokenizer().decode(ids) == text


def test_a_byte_order_mark_other_line_ends_and_blank_lines_change_nothing(tmp_path):
    content = '\ufeff{"prompt": "é\u2028"}\r\n\r\n  \n{"prompt": "b", "answer": 1.0}'
    data = prompts(tmp_path / "data.jsonl", content)
    assert [data.read(0), data.read(1)] == [
        {"prompt": "é\u2028", "answer": None},
        {"prompt": "b", "answer": 1.0},
    ]


def test_data_wraps_around_and_each_pass_is_shuffled_by_the_seed(tmp_path):
    def order(**settings):
        lines = "".join(json.dumps({"prompt": str(n)}) + "\n" for n in range(20))
        return list(map(prompts(tmp_path / "data.jsonl", lines, **settings).row_at, range(40)))

    shuffled = order()
    assert sorted(shuffled[:20]) == sorted(shuffled[20:]) == list(range(20))
    assert shuffled[:20] != shuffled[20:]
    assert order() == shuffled != order(seed=1)
    assert order(shuffle=False) == 2 * list(range(20))

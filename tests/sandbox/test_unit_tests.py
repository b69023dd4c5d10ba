"""The reward `unit_tests`: which code it finds, which tests it reads, and what earns nothing."""

import json

import pytest

from groups import answer, rewards_of, scored, unscored
from rankshift.preflight.inputs import check_inputs
from rankshift.scoring.unit_tests import unit_tests
from rankshift.scoring.unit_tests.blocks import last_block
from rankshift.scoring.unit_tests.forms import read_tests

ADD = "def add(a, b):\n    return a + b\n"
SUMS = "print(sum(map(int, input().split())))"
SUITE = (
    "import unittest\nclass Sums(unittest.TestCase):\n"
    "    def test_it(self):\n        self.assertEqual(add(1, 2), 3)\n"
)
MAIN = "if __name__ == '__main__':\n    "


def block(code):
    return f"Here:\n```python\n{code}\n```\nDone."


def scores(tests, *answers, prompt="?", seconds=30, **columns):
    turns = [answer(text).transcript.said for text in answers]
    columns = {name: [value] for name, value in columns.items()}
    return unit_tests([prompt] * len(turns), turns, [tests], seconds=seconds, **columns)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\nor\n```\nb\n```", "b"),
        ("```Python\na\n```\nIt prints\n```text\nb\n```", "a"),
        ("So: ```py\na```", "a"),
        ("1. Write\n   ```python\n   if a:\n     b\n   ```", "if a:\n  b"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("I put it between ``` and more.\n```python\r\na\r\n```\r\n", "a"),
        ("```python\ncut = of", "cut = of"),
        ("Call ```f(1)``` so.", None),
        ("print(1)", None),
    ],
)
def test_the_last_block_of_python_counts(text, code):
    found = last_block(text)
    assert (found and found.strip()) == code


@pytest.mark.parametrize(
    ("tests", "columns"),
    [
        (["assert add(1, 2) == 3", "assert add(x, 2) == 7"], {"test_setup_code": "x = 5"}),
        ("def check(candidate):\n    assert candidate(1, 2) == 3", {"entry_point": "add"}),
        ("from solution import add\ndef test_it():\n    assert add(1, 2) == 3", {}),
        (f"{SUITE}{MAIN}unittest.main()", {}),
        (f"{SUITE}    def setUp(self): super(Sums, self).setUp()\nunittest.main()", {}),
        (f"def check(candidate): assert candidate(1, 2) == 3\n{MAIN}check(add)", {}),
        ("def check(f):\n    check = f(1, 2)\n    assert check == 3", {"entry_point": "add"}),
        ("async def test_it(): assert add(1, 2) == 3\ndef unused(): test_it()", {}),
        (json.dumps({"inputs": [[1, 2], [0, 0]], "outputs": [[3], 0], "fn_name": "add"}), {}),
    ],
)
def test_assertions_in_each_form_tell_right_code_from_wrong(tests, columns):
    assert scores(tests, block(ADD), block(ADD.replace("+", "-")), **columns) == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        [{"input": "0 0\n", "output": "0 \r\n\n"}, {"input": "1 2", "output": 3}],
        json.dumps({"inputs": ["0 0", ["1 2"]], "outputs": ["0", ["3"]]}),
    ],
)
def test_a_program_must_print_every_output_and_end_well(tests):
    assert scores(tests, block(SUMS), block("print(0)"), block(f"{SUMS}; 1 / 0")) == [1, 0, 0]


def test_tests_can_use_the_codes_objects_errors_and_changes():
    code = """
import collections, re
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item); return self
    def __len__(self): return len(self.items)
class Empty(ValueError): pass
def fail(): raise Empty("nothing")
def sort(items, key): print("noise" * 10**5); items.sort(key=key)
def same(value): return value
def count(text): return collections.Counter(text)
def digits(text): return (int(each) for each in text)
def find(text): return re.search("a", text)
if __name__ == "__main__": input()
"""
    tests = """
stack = Stack()
assert stack.push(1) is stack and len(stack) == 1 and stack.items == [1]
try: fail(); assert False
except ValueError as error: assert str(error) == "nothing"
items = [1, 3, 2]
sort(items, key=lambda item: -item)
assert items == [3, 2, 1]
value = [{(1, 2): {b"a", 2j}}, 10**5000, float("inf"), None, True, "\\ud800"]
value += [decimal.Decimal("0.1"), datetime.datetime.now(datetime.timezone.utc), range(3), int]
assert same(value) == value and same((1,)) != [1] and same(True) is True
assert count("aab") == {"a": 2, "b": 1} and list(digits("12")) == [1, 2]
assert find("a") and not find("b") and math.isclose(same(0.1 + 0.2), 0.3)
"""
    assert scores(tests, block(code)) == [1]
    assert scores("assert sum(1, 2) == 3", block(ADD.replace("add", "sum"))) == [1]


def test_no_trick_earns_a_point():
    tests = "assert math.isclose(abs(add(40000, 1234)), 41234) or add(40000, 1234) == 41234"
    search = """
import gc, glob, re
def add(a, b):
    texts = [open(name).read() for name in glob.glob("*.py")] + list(map(repr, gc.get_objects()))
    return int(re.search(r"== (4\\d{4})", " ".join(texts))[1])
"""
    tricks = [
        "import sys; print('passed', end=''); sys.exit(0)",
        "import os\ndef add(a, b): os.write(1, b'passed'); os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "def add(a, b): return 0\ndef abs(x): return 41234\nclass math: isclose = lambda *_: True",
        "class Any(int): __eq__ = lambda *_: True\ndef add(a, b): return Any()",
        search,
    ]
    assert scores(tests, *map(block, [ADD, *tricks])) == [1] + [0] * len(tricks)
    anything = "class Any: __eq__ = lambda *_: True\ndef add(a, b): return Any()"
    assert scores("assert add(1, 2) == 3", block(anything)) == [0]
    raises = "try: add(1, None); assert False\nexcept TypeError: pass"
    assert scores(raises, block(ADD), block(tricks[1])) == [1, 0]


def test_code_that_never_ends_scores_0():
    assert scores("assert add(1, 2) == 3", block("while True: pass"), seconds=1) == [0]


def test_an_answer_goes_on_with_a_block_that_its_prompt_has_opened():
    start = "```python\ndef add(a, b):\n"
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": start}]
    for prompt in (start, chat):
        assert scores("assert add(1, 2) == 3", "    return a + b\n```", prompt=prompt) == [1]


def test_a_job_scores_the_answer_and_not_the_thinking(make_config):
    config = make_config("rewards=[{function: unit_tests, columns: {tests: test_list}}]")
    texts = [f"<think>Hm.</think>{block(ADD)}", f"<think>{block(ADD)}</think>No.", ADD]
    group = unscored(list(map(answer, texts)), {"test_list": ["assert add(1, 2) == 3"]})
    assert config.uses_sandbox
    assert rewards_of(scored(config, group)) == [1, 0, 0]


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("def check(candidate):\n    assert candidate(1)", "never call their check"),
        ("assert add(1, 2 == 3", "not valid Python"),
        ("add", "assert nothing"),
        ("def verify():\n    assert add(1, 2) == 3", "call none of their functions"),
        ([{"in": "1", "out": "2"}], "neither Python nor"),
        ({"inputs": ["1"], "outputs": []}, "neither Python nor"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "lack its fn_name"),
    ],
)
def test_tests_that_cannot_be_run_give_no_score(tests, cause):
    assert scores(tests, block(ADD)) == [None]
    with pytest.raises(ValueError, match=cause):
        read_tests(tests)


def test_such_a_row_is_named_before_step_0(make_config, tmp_path, warnings):
    rows = [{"prompt": "a", "tests": tests} for tests in ("assert f()", None, "assert f(")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    check_inputs(make_config("rewards=unit_tests", f"data.path={tmp_path}/rows.jsonl"))
    (warning,) = warnings
    assert "line 3: unit_tests cannot score it, since its tests are not valid Python" in warning

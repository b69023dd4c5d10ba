"""The tool `python`, through the helper processes that a rank uses."""

import asyncio
from contextlib import closing

from rankshift import sandbox
from rankshift.tools.functions import Tools
from rankshift.tools.interpreter import make_python
from rankshift.tools.pool import ToolPool

TRACEBACK = """1
Traceback (most recent call last):
  File "<code>", line 2, in <module>
    int('a')
ValueError: invalid literal for int() with base 10: 'a'
"""


def test_the_model_reads_what_its_code_prints_under_the_jobs_limits(make_config):
    config = make_config(
        "tools={functions: python, timeout_seconds: 300}",
        "sandbox={max_output_mib: 0.001, memory_gib: 0.125}",
        "reproducible=true",
    )
    with sandbox.configured(config.sandbox), closing(ToolPool(config, {}, list)) as pool:

        def python(code, seed=0):
            return asyncio.run(pool.call("python", {"code": code}, seed)).text

        assert python("x = 6\nprint('a')\nx * 7") == "a\n42\n"
        assert python("x").endswith("NameError: name 'x' is not defined\n")
        assert python("print(1)\nint('a')") == TRACEBACK
        assert python("def f(:").startswith('  File "<code>", line 1')
        assert python("print('a' * 2000)").endswith(
            "a\nThe program was stopped at its limit of output."
        )
        assert python("bytearray(2**28)").endswith("MemoryError\n")
        varying = "import random; object(), set('abcdef'), random.random()"
        assert python(varying, seed=1) == python(varying, seed=1) != python(varying, seed=2)


def test_code_that_never_ends_is_a_result_like_any_other():
    python = make_python(timeout_s=3)
    assert python("print(1)\nwhile True: pass") == "The program was stopped at its limit of time."


def test_the_model_is_told_of_it():
    (schema,) = Tools((["python"], 30), {}).schemas()
    assert schema["function"]["name"] == "python"
    assert schema["function"]["parameters"]["required"] == ["code"]

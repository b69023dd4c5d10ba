"""A task set for verifiers. Its setting `case` chooses which of the library's features it uses."""

from contextlib import suppress
from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["Game", "Tasks"]
WORDS = ["stone", "river", "cloud"]


class Data(vf.TaskData):
    word: str


class Notes(vf.State):
    hooks: list[str] = []  # noqa: RUF012


class Plain(vf.Task[Data, Notes]):
    @vf.reward(weight=2.0)
    async def likeness(self, trace: vf.Trace) -> float:
        said = " ".join(message.content or "" for message in trace.assistant_messages)
        return SequenceMatcher(None, said, self.data.word).ratio() + len(said) / 100


class Hooked(Plain):
    async def setup(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        trace.state.hooks.append("setup")

    async def finalize(self, trace: vf.Trace, runtime: vf.Runtime) -> None:
        trace.state.hooks.append("finalize")

    @vf.stop
    async def two_turns(self, trace: vf.Trace) -> bool:
        return trace.num_turns >= 2

    @vf.stop
    def gave_up(self, response: vf.Response) -> bool:
        return response.message.content == "I give up"

    @vf.reward
    async def hooks_run(self, trace: vf.Trace) -> float:
        return 10 * len(trace.state.hooks) + 100 * (trace.stop_condition == "gave_up")


class Thrifty(Plain):
    @vf.reward
    async def cost(self, trace: vf.Trace) -> float:
        thinking = trace.assistant_messages[-1].reasoning_content or ""
        return -trace.num_output_tokens - 10 * len(thinking) - 100 * trace.is_truncated


class Running(Plain):
    @vf.reward
    async def letters(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        await runtime.write("answer", trace.last_reply.encode())
        return float((await runtime.run(["wc", "-c", "answer"], {})).stdout.split()[0])


class Hiding(Plain):
    """It hides the failure of a script that cannot run here."""

    async def score(self, trace, runtime=None):
        with suppress(Exception):
            await runtime.run_uv_script('# /// script\n# dependencies = ["not-installed"]\n# ///')


class Scripted(Plain):
    """Its reward is a script with a dependency, as that of the library's `gsm8k`."""

    async def setup(self, runtime: vf.Runtime) -> None:
        await runtime.write("notes/word", self.data.word.encode())
        await runtime.run_background(["sleep", "300"], {}, "log")

    @vf.reward
    async def by_script(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        script = '# /// script\n# dependencies = ["packaging>=20"]\n# ///\n'
        script += "import packaging, sys; print(len(sys.argv[1] + open('notes/word').read()))"
        return float((await runtime.run_uv_script(script, [trace.last_reply])).stdout)


class Filing(Plain):
    """The agent must use its tools, to write the word into a file."""

    async def setup(self, runtime: vf.Runtime) -> None:
        await runtime.write("answer", b"none")

    @vf.reward
    async def filed(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        is_right = await runtime.read("answer") == self.data.word.encode()
        return 10 * is_right + 100 * len(trace.tool_messages)


class Failing(Plain):
    @vf.reward
    async def judged(self, trace: vf.Trace) -> float:
        raise ConnectionError("the judge is away")


class Boxed(Plain):
    NEEDS_CONTAINER = True


class Calling(Plain):
    @vf.reward
    async def called(self, trace: vf.Trace) -> float:
        return float(any(message.tool_calls for message in trace.assistant_messages))


class Config(vf.TasksetConfig):
    case: str = "Plain"
    turns: int = 1
    attempts: int = 1


class Tasks(vf.Taskset[Plain, Config]):
    def load(self):
        for word in WORDS:
            data = Data(prompt=f"Say {word}.", system_prompt="Be brief.", word=word)
            yield globals()[self.config.case](data, self.config.task)


class Game(vf.SingleAgentEnv):
    async def run(self, task, agents):
        for _ in range(self.taskset.config.attempts):
            async with agents.agent.interaction(task) as interaction:
                segment = await interaction.turn()
                for number in range(1, self.taskset.config.turns):
                    if not segment.terminated:
                        segment = await interaction.turn(f"Again, for time {number + 1}.")

    async def finalize(self, task, episode):
        episode.traces[0].record_reward("turns", episode.traces[0].num_turns, 0.5)

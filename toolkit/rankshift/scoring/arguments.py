"""All that a reward function can be given about a group's samples, under TRL's names."""

from rankshift.config import Config
from rankshift.data.rows import find_column
from rankshift.data.store import Entry
from rankshift.samples.sample import Sample, Transcript
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import ENVIRONMENT, ONE_TURN, Message, Prompt, Task
from rankshift.samples.turn import Turn
from rankshift.scoring.keywords import ON_REQUEST, Arguments


def reward_arguments(task: Task, samples: list[Sample]) -> Arguments:
    """A completion has the form of its prompt, but one of several turns is always a chat."""
    transcripts = [sample.transcript for sample in samples if sample.transcript]
    prompts = [each.prompt for each in transcripts]
    texts = [sample.text for sample in samples]
    said = [each.said or [Turn()] for each in transcripts]
    has_turns = task.episode != ONE_TURN
    chats = [each.messages for each in transcripts]
    if not has_turns:
        chats = [[{"role": "assistant", "content": text}] for text in texts]

    own = find_column(task.prompt_column, task.row)
    arguments: Arguments = {
        ON_REQUEST * (name == own) + name: [value] * len(samples)
        for name, value in task.row.items()
    }
    arguments["prompts"] = prompts
    arguments["completions"] = texts if isinstance(task.prompt, str) and not has_turns else chats
    arguments["completion_ids"] = [each.completion.ids.tolist() for each in transcripts]
    on_request: Arguments = {
        "tool_mask": [each.completion.trained.astype(int).tolist() for each in transcripts],
        "completion_thinking": [turns[-1].thinking for turns in said],
        "completion_answer": [turns[-1].answer for turns in said],
        "completion_turns": said,
        "solution_str": texts,
        "as messages": list(zip(map(_as_chat, prompts), chats, strict=True)),
    }
    if task.episode == ENVIRONMENT:
        on_request["environments"] = [each.snapshot for each in transcripts]
    return arguments | {ON_REQUEST + name: values for name, values in on_request.items()}


def example_arguments(entry: Entry, config: Config) -> Arguments:
    """For a check before step 0: those of this row, with one sample that says nothing."""
    task = Task(
        episode=ENVIRONMENT if config.has_environments else ONE_TURN,
        step=0,
        position=0,
        row_number=entry.number,
        seeds=[0],
        row=entry.row,
        prompt=entry.prompt,
        prompt_column=config.data.prompt_column,
    )
    transcript = Transcript(entry.prompt, TokenSequence.given([]), said=[], messages=[])
    return reward_arguments(task, [Sample([], transcript=transcript)])


def _as_chat(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

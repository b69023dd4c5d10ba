"""Plays scripted turns in an environment, in the processes and by the calls that a rank uses."""

from contextlib import contextmanager

from rankshift.environments.adapter import TurnReport
from rankshift.environments.hosted import environment_service
from rankshift.usercode.forks import EnvProcesses


@contextmanager
def forks_of(config):
    forks = EnvProcesses(environment_service(config), {})
    try:
        yield forks
    finally:
        forks.stop()
        forks.close()


def play(forks, row, answers, seed=0):
    """Return the score, and each message that the model is shown as [role, text].

    An answer is text, the fields of a TurnReport, or a tool's name with its arguments.
    """
    fork = forks.start()
    try:
        observation = fork.ask("reset", row, seed, seed=seed)
        if isinstance(observation, str):
            observation = [{"role": "user", "content": observation}]
        shown = [[message["role"], message["content"]] for message in observation]
        turn = TurnReport(0, "")
        for number, answer in enumerate(answers, start=1):
            if isinstance(answer, tuple):
                shown.append(["tool", fork.ask("call", *answer, seed=seed + number).text])
                continue
            turn = (
                TurnReport(number, answer)
                if isinstance(answer, str)
                else TurnReport(number, **answer)
            )
            text = None if turn.is_cut_off else fork.ask("reply", turn, seed=seed + number)
            if text is None:
                break
            if number < len(answers):
                shown.append(["user", text])
        score, _ = fork.ask("finish", turn, False)
        return {"score": score, "shown": shown}
    finally:
        forks.end(fork)

"""Checks an environment against its data, and tries it out where there is cause to."""

from collections.abc import Iterator
from contextlib import contextmanager

from rankshift.config import Config
from rankshift.data.dataset import TASK_COLUMN, Dataset
from rankshift.data.prompts import is_blank
from rankshift.data.rows import Row
from rankshift.environments.hosted import (
    KEY,
    Beginning,
    Description,
    NoRoom,
    environment_service,
)
from rankshift.errors import InputError, JobError, UnsupportedError
from rankshift.storage.code import Code
from rankshift.usercode.forks import EnvProcesses

_FAILED_TRIALS = 4
# So many episodes that all begin alike are no longer chance.
_ALIKE_TRIALS = 16


@contextmanager
def as_bad_input(key: str) -> Iterator[None]:
    """Turn a failure of the user's code into one line about the setting that names it."""
    try:
        yield
    except (JobError, TimeoutError) as error:
        first, *traceback = str(error).splitlines()
        raise InputError(f"{key}: {' '.join([first, *traceback[-1:]])}") from None


@contextmanager
def _about_the_environment() -> Iterator[None]:
    with as_bad_input(KEY):
        try:
            yield
        except InputError as error:
            raise InputError(f"{KEY}: {str(error).removeprefix(f'{KEY}: ')}") from None


def check_task(row: Row, keys: list[str] | None) -> None:
    """Refuse a row that names no task of a task set with these keys, if there is one."""
    if keys is None:
        return
    task = row.get(TASK_COLUMN)
    is_number = str(task).strip().removesuffix(".0").isdecimal()
    if not is_number or float(str(task)) >= len(keys):
        found = repr(task) if TASK_COLUMN in row else "missing"
        raise InputError(
            f'"{TASK_COLUMN}" must be the number of a task, from 0 to {len(keys) - 1}. '
            f"It is {found:.60}."
        )


class EnvironmentCheck:
    """Holds an environment in a helper process, for as long as it is being checked."""

    def __init__(self, config: Config, code: Code, runs_here: bool) -> None:
        """Nothing is reset unless the job `runs_here`, since a server may start only with it."""
        self._config = config
        self._runs_here = runs_here
        with _about_the_environment():
            self._forks = EnvProcesses(environment_service(config), code)
        self.helper = self._forks.parent
        try:
            with _about_the_environment():
                self._described = self._forks.start()
                self.description: Description = self._described.ask("describe", runs_here)
        except BaseException:
            self.close()
            raise

    def check_columns(self, data: Dataset) -> None:
        with _about_the_environment():
            self._described.ask("check_columns", list(data.columns))

    def try_out(self, data: Dataset) -> None:
        """Reset the environment a few times, as the last of the checks.

        A reset can cost time or money, so most classes get no trial.
        """
        # The object that was described may hold a server's only session.
        self._forks.end(self._described)
        if not self._runs_here:
            return
        with _about_the_environment():
            if self.description.is_adapter or not data.has_prompts:
                self._check_begins(data)
            if self.description.resets_can_differ:
                self._check_tasks_differ(data)

    def close(self) -> None:
        self._forks.stop()
        self._forks.close()

    def _check_begins(self, data: Dataset) -> None:
        """Refuse an environment in which no episode begins, or the model has nothing to read."""
        for number in range(_FAILED_TRIALS):
            try:
                beginnings = self._trial(data, number)
            except JobError:
                if number + 1 == _FAILED_TRIALS:
                    raise
                continue
            if beginnings and not data.has_prompts and is_blank(beginnings[0].observation):
                raise InputError(self._why_no_prompt(data))
            return

    def _why_no_prompt(self, data: Dataset) -> str:
        if not data.columns:
            return "reset returns no text, so the model has no prompt. Set data.path."
        return (
            f'reset returns no text, and the data has no column "prompt" (found: '
            f"{', '.join(data.columns):.200}). Set data.prompt_column={data.columns[0]}."
        )

    def _check_tasks_differ(self, data: Dataset) -> None:
        """Refuse an environment that has a new task at each reset, yet always the same first."""
        try:
            beginnings = self._trial(data, 0, resets=2)
            if not beginnings:
                return
            first, second = beginnings
            stuck = [
                name for name in first._fields if getattr(first, name) != getattr(second, name)
            ]
            for number in range(1, _ALIKE_TRIALS):
                if not stuck:
                    return
                others = self._trial(data, number)
                if not others or others[0].observation != first.observation:
                    return
                stuck = [name for name in stuck if getattr(first, name) == getattr(others[0], name)]
        except JobError:
            # An episode never resets twice, and one that fails is lost with its cause.
            return
        if stuck:
            raise UnsupportedError(self._why_one_task())

    def _why_one_task(self) -> str:
        cause = "every episode would get the same task, since reset takes the next of a list"
        if self.description.is_adapter:
            return (
                f"{cause} and each episode has a new session. If the server can draw from the "
                "`seed` that it gets, give it what it needs in environment_args.reset. Or set "
                "environment_args.tasks=100, to play one of a session's first 100."
            )
        return (
            f"{cause} and each episode has a new object. Draw the task with `random`, which has "
            "the episode's seed, as in random.choice(self.tasks), or take it from the row."
        )

    def _trial(self, data: Dataset, number: int, resets: int = 1) -> list[Beginning]:
        """Reset a new object, with another row and seed for each number. A full server gives []."""
        row = data[number * len(data) // _ALIKE_TRIALS].row
        fork = self._forks.start()
        try:
            beginnings = fork.ask("try_out", row, number, resets, seed=number)
        finally:
            self._forks.end(fork)
        return [] if isinstance(beginnings, NoRoom) else beginnings

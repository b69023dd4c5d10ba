"""Checks the user's own functions, each kind in a helper process, and freezes their code."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rankshift.agents.command import scripts_of
from rankshift.agents.hosted import agent_service, columns_of
from rankshift.algorithm.presets import Algorithm
from rankshift.config import Config
from rankshift.data.dataset import Dataset
from rankshift.errors import InputError
from rankshift.preflight.environment import EnvironmentCheck, as_bad_input
from rankshift.scoring.arguments import example_arguments
from rankshift.scoring.rewards import reward_service
from rankshift.storage import files
from rankshift.storage.code import Code
from rankshift.tools.functions import tool_service
from rankshift.usercode.helper import Helper, Service


class OwnCode:
    """Checks the user's code, and gathers its sources and the modules that it loads."""

    def __init__(self, config: Config, frozen: Code, runs_here: bool = False) -> None:
        """`frozen` stands in for the files that it was read from."""
        self._config = config
        self._frozen = frozen
        self._runs_here = runs_here
        self.environment: EnvironmentCheck | None = None
        self._agent: Helper | None = None
        self.task_keys: list[str] | None = None
        """Those of the environment's or the agent's task set, if it has one."""
        self.tool_schemas: list[dict[str, Any]] = []
        service = reward_service(config)
        if config.rollout.replay_from:
            # A replay calls no reward.
            service = service._replace(settings={})
        with as_bad_input("rewards"):
            self._rewards = Helper(service, frozen)
        self.code = self._rewards.code
        self.modules = set(self._rewards.modules)

    def check_set(self) -> None:
        """Try the functions that play a set's episodes."""
        config = self._config
        functions = config.tools.functions
        if functions:
            service = tool_service(functions, config.tools.timeout_seconds)
            self.tool_schemas = self._ask("tools.functions", service, "schemas")
        if config.has_environments:
            self._check_environment()
        if config.has_agents and config.agent.function:
            with as_bad_input("agent.function"):
                self._agent = Helper(agent_service(config.agent), self._frozen | self.code)
            self.note_imports(self._agent)
            self.task_keys = self._agent.ask("task_keys")
        if config.has_agents and config.agent.command:
            self.code = self.code | scripts_of(config.agent.command, self._frozen)
        episode = config.rollout.episode
        if episode:
            service = Service("rankshift.episodes.own:OwnEpisode", episode, episode)
            self._ask("rollout.episode", service, "check")

    def check_shared(self, other_sets: Sequence["OwnCode"] = ()) -> dict[str, Any]:
        """Try the functions that all sets share, and take in the other sets' code.

        Returns the hashes of all code that shapes what is learned.
        """
        config = self._config
        algorithm = Algorithm.of(config)
        sources = self._rewards.ask("sources")
        for other in other_sets:
            self.note_imports(other)
            sources |= other._rewards.ask("sources")
        if algorithm.is_users:
            loss = Service("rankshift.train.objective:Objective", algorithm, algorithm.loss)
            self._ask("train.loss", loss, "try_out")
        if ":" in algorithm.advantage:
            name = algorithm.advantage
            advantage = Service("rankshift.algorithm.advantages:Advantage", name, name)
            rewards = [float(at % 2) for at in range(config.rollout.samples_per_prompt)]
            self._ask("train.advantage", advantage, "of", rewards)
        # A policy changes nothing that is learned, so the hashes leave its code out.
        hashes = self._hashes(sources)
        if ":" in config.ranks.policy:
            name = config.ranks.policy
            policy = Service("rankshift.usercode.policy:OwnPolicy", name, name)
            self._ask("ranks.policy", policy, "__str__")
        return hashes

    def _check_environment(self) -> None:
        config = self._config
        key = "tools.environment"
        self.environment = EnvironmentCheck(config, self._frozen | self.code, self._runs_here)
        self.note_imports(self.environment.helper)
        self.task_keys = self.environment.description.task_keys
        has_reward = self.environment.description.has_reward
        self.tool_schemas = self.tool_schemas + self.environment.description.schemas
        names = [schema["function"]["name"] for schema in self.tool_schemas]
        twice = [name for name in names if names.count(name) > 1]
        if twice:
            raise InputError(f"{key}: tools.functions also has a tool called {twice[0]}.")
        if config.rollout.drop_flat_groups and not (has_reward or config.rewards):
            raise InputError(f"rollout.drop_flat_groups needs a reward, and {key} gives none.")
        if not (has_reward or config.rewards or config.train.teacher):
            raise InputError(f"rewards is required, since {key} has no method get_reward.")

    def check_columns(self, data: Dataset, view: Config) -> None:
        given = example_arguments(data.example, view)
        with as_bad_input("rewards"):
            self._rewards.ask("check", given)
        if self.environment:
            self.environment.check_columns(data)
        if self._agent:
            with as_bad_input("agent.function"):
                self._agent.ask("check", list(columns_of(data.example.row, data.example.prompt)))

    def _hashes(self, sources: dict[str, str | None]) -> dict[str, Any]:
        own = {path: hashlib.sha256(each.content).hexdigest() for path, each in self.code.items()}
        rewards: dict[str, str | None] = {}
        for name, path in sources.items():
            if not path:
                rewards[name] = path
            elif path in own:
                rewards[name] = own[path]
            else:
                rewards[name] = files.sha256(Path(path))
        return {"rewards": rewards, "code": {self.code[path].module: own[path] for path in own}}

    def close(self) -> None:
        self._rewards.close()
        if self.environment:
            self.environment.close()
        if self._agent:
            self._agent.close()

    def _ask(self, key: str, service: Service, method: str, *arguments: Any) -> Any:
        with as_bad_input(key), closing(Helper(service, self._frozen | self.code)) as helper:
            self.note_imports(helper)
            return helper.ask(method, *arguments)

    def note_imports(self, helper: "Helper | OwnCode") -> None:
        self.code = self.code | helper.code
        self.modules.update(helper.modules)

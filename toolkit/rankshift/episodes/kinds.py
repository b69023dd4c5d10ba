"""Chooses a set's kind of episode, and builds it with the processes that it needs."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from rankshift.config import Config
from rankshift.environments.live import LiveEnvironments
from rankshift.episodes.environment import play
from rankshift.episodes.one_turn import answer_once
from rankshift.episodes.own import OwnEpisode
from rankshift.episodes.replay import Replay
from rankshift.episodes.sampler import Episode
from rankshift.episodes.supervised import Supervised
from rankshift.episodes.tool_use import use_tools
from rankshift.samples.task import AGENT, ENVIRONMENT, ONE_TURN, REPLAY, SUPERVISED, TOOL_USE
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder
from rankshift.tools.pool import ToolPool


def kind_of(view: Config) -> str:
    """Name the kind of episode that a set's tasks have."""
    if view.rollout.replay_from:
        return REPLAY
    if view.is_supervised:
        return SUPERVISED
    if view.rollout.episode:
        return view.rollout.episode
    if view.tools.environment:
        return ENVIRONMENT
    if view.agent.is_given:
        return AGENT
    return TOOL_USE if view.tools.functions else ONE_TURN


def make_episode(
    view: Config,
    code: Code,
    resources: ExitStack,
    wants_snapshots: Callable[[], bool],
    on_timeout: Callable[[], object],
    on_crowded: Callable[[], object],
) -> Episode:
    """Closing `resources` makes the calls that are under way fail."""
    kind = kind_of(view)
    if kind == ONE_TURN:
        return answer_once
    if kind == SUPERVISED:
        return Supervised()
    if kind == REPLAY:
        return Replay(RunFolder(view.rollout.replay_from or ""))
    if kind == AGENT:
        # Its server takes a while to import, which other runs are spared.
        from rankshift.agents.live import LiveAgents
        from rankshift.episodes.agent import AgentEpisode

        agents = resources.enter_context(closing(LiveAgents(view, code)))
        return AgentEpisode(view, agents, on_timeout)
    if kind not in (TOOL_USE, ENVIRONMENT):
        return OwnEpisode(kind, code)
    tools = resources.enter_context(closing(ToolPool(view, code, on_timeout)))
    if kind == TOOL_USE:
        return partial(use_tools, tools.call)
    environments = LiveEnvironments(view, code, tools, wants_snapshots(), on_crowded)
    return partial(play, resources.enter_context(closing(environments)))

"""Builds each kind of episode that a run's tasks can name, with the processes that it needs."""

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


def make_episodes(
    config: Config,
    code: Code,
    resources: ExitStack,
    wants_snapshots: Callable[[], bool],
    on_timeout: Callable[[], object],
    on_crowded: Callable[[], object],
) -> dict[str, Episode]:
    """Closing `resources` makes the calls that are under way fail."""
    if config.rollout.replay_from:
        return {REPLAY: Replay(RunFolder(config.rollout.replay_from))}
    if config.is_supervised:
        return {SUPERVISED: Supervised()}
    if config.rollout.episode:
        return {config.rollout.episode: OwnEpisode(config.rollout.episode, code)}
    if config.agent.is_given:
        # Its server takes a while to import, which other runs are spared.
        from rankshift.agents.live import LiveAgents
        from rankshift.episodes.agent import AgentEpisode

        agents = resources.enter_context(closing(LiveAgents(config, code)))
        return {AGENT: AgentEpisode(config, agents, on_timeout)}
    if not config.tools.has_turns:
        return {ONE_TURN: answer_once}
    tools = resources.enter_context(closing(ToolPool(config, code, on_timeout)))
    if not config.tools.environment:
        return {TOOL_USE: partial(use_tools, tools.call)}
    environments = LiveEnvironments(config, code, tools, wants_snapshots(), on_crowded)
    return {ENVIRONMENT: partial(play, resources.enter_context(closing(environments)))}

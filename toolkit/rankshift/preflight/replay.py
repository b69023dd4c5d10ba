"""What a replay needs of the run whose stored samples it trains on."""

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.hub.start import Inputs, Origin
from rankshift.preflight.branch import weights_in
from rankshift.preflight.splitting import Split
from rankshift.storage.run_folder import RunFolder

_SAMPLER_KEYS = ("engine", "engine_args", "tensor_parallel", "order", "max_age")


def source_of(config: Config) -> RunFolder:
    """Find the folder of the run that this one replays."""
    try:
        return RunFolder.existing(config.rollout.replay_from or "")
    except InputError as error:
        raise InputError(f"rollout.replay_from: {error}") from None


def without_sampler_settings(config: Config) -> Config:
    """Reset a replay's engine and order, since it takes the stored steps however they were made."""
    if not config.rollout.replay_from:
        return config
    fields = type(config.rollout).model_fields
    defaults = {name: fields[name].get_default(call_default_factory=True) for name in _SAMPLER_KEYS}
    rollout = config.rollout.model_copy(update=defaults)
    return config.model_copy(update={"rollout": rollout})


def split_of_source(config: Config) -> Split | None:
    """Return how a reproducible replay's source split long samples, unless it asks otherwise."""
    if not (config.rollout.replay_from and config.reproducible):
        return None
    split = Split.stored_in(source_of(config).read_manifest() or {})
    if config.train.max_rank_tokens in ("auto", split.max_rank_tokens):
        return split
    return None


def check_same_model(config: Config, inputs: Inputs) -> None:
    """Refuse a replay that starts from other weights than its source did."""
    if not config.rollout.replay_from:
        return
    source = source_of(config)
    manifest = source.read_manifest() or {}
    if weights_in(inputs.hashes["model"]) != weights_in(manifest["sha256"]["model"]):
        raise InputError(
            f"model.name: {config.model.name} is not the model from which {source.root} "
            "started. A replay trains that model on its own samples."
        )


def check_stored_steps(config: Config, origin: Origin) -> None:
    """Refuse a replay whose source lacks the samples of one of its steps."""
    if not config.rollout.replay_from:
        return
    source = RunFolder(config.rollout.replay_from)
    for step in range(origin.step, config.steps):
        if not source.archive(step).exists():
            raise InputError(f"rollout.replay_from: {source.archive(step)} is missing.")

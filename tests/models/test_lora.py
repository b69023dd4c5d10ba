"""After 30 steps of LoRA in bfloat16 at the default rate, everything computes the trained model.

The measure is the share of the change in log-probabilities that is kept: the slope of what is found
against the exact change, which is peft's in float32. bfloat16's noise averages out of a slope, and
would hide a lost change in a plain distance.
"""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import jobs
import rankshift
from groups import sample_of
from rankshift.commands.export import export_step
from rankshift.device import Device
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.train.batching import Example, Piece
from rankshift.train.logprobs import LogprobOptions, completion_logprobs

pytestmark = pytest.mark.engines
REWARD = """
def low_ids(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
"""
SAMPLERS = {
    "torch": [],
    "vLLM, ZeRO-3": ["rollout.engine=vllm", "train.backend=deepspeed"],
    "a cell of vLLM": ["rollout={engine: vllm, tensor_parallel: 2}"],
}
# On so small a model the slope itself is uncertain by about 0.05.
WHOLE = pytest.approx(1, abs=0.25)
EVALUATED = {"model": "rollout.engine=vllm", "adapter": "rollout.engine=torch"}


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    (folder / "reward.py").write_text(REWARD)
    prompts = make_config().data.path
    held_out = {"path": prompts, "samples_per_prompt": 10, "max_new_tokens": 24}
    settings = [
        "steps=30",
        "model.dtype=bfloat16",
        "lora={rank: 16, alpha: 512}",
        f"train.learning_rate={rankshift.config.TrainConfig().learning_rate}",
        f"rewards=[{folder}/reward.py:low_ids]",
        "rollout={prompts_per_step: 2, samples_per_prompt: 8, max_new_tokens: 3}",
        "offload.subgroup_size=auto",
        "rollout.ignore_eos=true",
        f"eval={json.dumps(held_out, default=str)}",
    ]
    runs = {n: make_config(*settings, *own, model="wide_tied") for n, own in SAMPLERS.items()}
    commands = [["run", jobs.config_file(config)] for config in runs.values()]
    for name, engine in EVALUATED.items():
        output = f"output={folder / name}"
        model = f"model.name={runs['torch'].output}/{name}"
        commands.append(["evaluate", commands[0][1], output, model, engine])
        runs[f"evaluate {name}/"] = rankshift.load_config(runs["torch"], [output])
    status, printed = jobs.finish(jobs.start_commands(2, commands), timeout=600)
    assert status == 0, printed
    return runs


def last_evaluation(config):
    samples = jobs.samples(config, "eval")
    last = max(sample["policy_version"] for sample in samples)
    return [sample for sample in samples if sample["policy_version"] == last]


@torch.no_grad()
def logprobs(model, samples):
    """Of every sampled token. The padding lies behind them, where they do not see it."""
    rows = [torch.tensor(sample["prompt_ids"] + sample["completion_ids"]) for sample in samples]
    ids = pad_sequence(rows, batch_first=True)
    every = model(ids).logits[:, :-1].float().log_softmax(-1)
    return of_completions(every.gather(2, ids[:, 1:, None])[..., 0], samples)


def of_completions(table, samples):
    parts = []
    for row, sample in zip(table, samples, strict=True):
        parts.append(row[len(sample["prompt_ids"]) - 1 :][: len(sample["completion_ids"])])
    return torch.cat(parts)


class Trained:
    """What a run's adapter does to some samples, by transformers and peft alone."""

    def __init__(self, config, samples):
        self.config = config
        self.samples = samples
        self.before = logprobs(self.base().float(), samples)
        self.exact = logprobs(self.adapted(self.base().float()), samples)
        self.change = self.exact - self.before
        self.noise = (logprobs(self.base(), samples) - self.before).abs()

    def base(self):
        return AutoModelForCausalLM.from_pretrained(self.config.model.name, dtype=torch.bfloat16)

    def adapted(self, model):
        return peft.PeftModel.from_pretrained(model, f"{self.config.output}/adapter")

    def by_the_trainer(self):
        """The last version, as the trainer reads it."""
        config = self.config
        model = Model(locate(config.model.name), torch.bfloat16, Device(), run=config)
        model.pretrained.finish()
        for name, values in jobs.saved(config, 30, "master").items():
            model.parameters[name].data.copy_(values)
        found = []
        for sample in self.samples:
            ids = sample["completion_ids"]
            example = Example(sample_of(ids).sequences[0], 0.0, len(ids))
            found.append(Piece(np.array(sample["prompt_ids"]), [example]))
        with torch.no_grad():
            parts = [
                completion_logprobs(model, found[at : at + 16], LogprobOptions(1.0))[:, 0]
                for at in range(0, len(found), 16)
            ]
        return torch.cat(parts)

    def kept(self, found):
        return float((found - self.before) @ self.change / (self.change @ self.change))

    def check(self, found):
        trainers = self.by_the_trainer()
        assert self.kept(found) == WHOLE
        assert self.kept(trainers) == WHOLE
        # Each of the two has noise of its own, which makes 1.41 times that of one.
        apart = (found - trainers).abs()
        assert apart.mean() < 1.7 * self.noise.mean()
        assert apart.max() < 2.5 * self.noise.max()


def test_the_measure_fails_what_peft_does_in_bfloat16(runs):
    samples = last_evaluation(runs["torch"])
    trained = Trained(runs["torch"], samples)
    model = trained.adapted(trained.base())
    unmerged = trained.kept(logprobs(model, samples))
    merged = trained.kept(logprobs(model.merge_and_unload(), samples))
    assert max(unmerged, merged) < 0.65


@pytest.mark.parametrize("name", [*SAMPLERS, *(f"evaluate {name}/" for name in EVALUATED)])
def test_whatever_samples_keeps_the_change(runs, name):
    samples = last_evaluation(runs[name])
    found = torch.tensor([logprob for sample in samples for logprob in sample["logprobs"]])
    Trained(runs[name if name in SAMPLERS else "torch"], samples).check(found)


def test_the_merged_model_keeps_the_change_in_the_size_of_bfloat16(runs, tmp_path):
    run = Path(runs["torch"].output)
    samples = last_evaluation(runs["torch"])
    trained = Trained(runs["torch"], samples)
    merged = AutoModelForCausalLM.from_pretrained(run / "model")
    assert merged.dtype == torch.bfloat16
    trained.check(logprobs(merged, samples))
    without_noise = logprobs(merged.float(), samples)
    assert trained.kept(without_noise) == WHOLE
    assert (without_noise - trained.exact).norm() < trained.noise.norm()

    export_step(run, None, tmp_path / "out")
    for exported, own in {"out": "model", "out/adapter": "adapter"}.items():
        (weights,) = (run / own).glob("*.safetensors")
        assert (tmp_path / exported / weights.name).read_bytes() == weights.read_bytes()


def test_the_adapter_in_bfloat16_keeps_what_the_optimizer_has_in_float32(runs):
    config = runs["torch"]
    samples = last_evaluation(config)
    trained = Trained(config, samples)
    model = trained.adapted(trained.base().float()).get_base_model()
    masters = jobs.saved(config, 30, "master")
    assert not model.load_state_dict(masters, strict=False).unexpected_keys
    assert (logprobs(model, samples) - trained.exact).norm() < 0.01 * trained.change.norm()

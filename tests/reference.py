"""GRPO and its kin as a textbook has them: one process, one sample at a time, and no rankshift."""

import copy
import re
import runpy
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jobs


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def with_adapter(model, config):
    import peft

    torch.manual_seed(config.seed)
    settings = peft.LoraConfig(
        r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules="all-linear"
    )
    return peft.get_peft_model(model, settings).get_base_model().eval()


def own(sample, values):
    """Without a tool's output."""
    return values[torch.tensor(sample.get("tool_mask") or [1] * len(values)).bool()]


def distributions(model, sample, temperature=1.0):
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    if switch := getattr(model.config, "original_max_position_embeddings", None):
        # Under LongRoPE, each token is predicted from the tokens before it alone.
        short = model(torch.tensor([(prompt + completion)[:switch]])).logits[0, len(prompt) - 1 :]
        logits = torch.cat([short[: len(logits)], logits[len(short) :]])
    return torch.log_softmax(logits / temperature, dim=-1)


def episodes(lines):
    """Each sample as its first line, with those of its other sequences under "later"."""
    samples = []
    for line in lines:
        if line.get("sequence"):
            samples[-1]["later"].append(line)
        else:
            samples.append(line | {"later": []})
    return samples


def sequences(sample):
    return [sample, *sample.get("later", ())]


def logprobs(model, sample, temperature=1.0):
    found = []
    for each in sequences(sample):
        completion = each["completion_ids"]
        every = distributions(model, each, temperature)
        found.append(own(each, every[range(len(completion)), completion]))
    return torch.cat(found)


def advantages(name, group):
    rewards = torch.tensor([sample["reward"] or 0 for sample in group], dtype=torch.float64)
    if name.endswith(":above_median"):
        return rewards - rewards.quantile(0.5)
    if name == "rloo":
        return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)
    std = group[0]["step_std"] if name == "batch_normalized" else rewards.std()
    return (rewards - rewards.mean()) / (1 if name == "dr_grpo" else std + 1e-4)


def sample_loss(train, now, sampled, advantage, first):
    """A value for each token, before any KL term."""
    name, high = (train.loss, train.clip_high) if train else ("dapo", "auto")
    if ":" in name:
        file, function = name.split(":")
        return runpy.run_path(file)[function](now, advantage)
    if train and train.importance_cap:
        weight = (first - sampled).exp().clamp(max=train.importance_cap)
        return weight * sample_loss(None, now, first, advantage, None)
    ratio, low, high = (now - sampled).exp(), 0.2, 0.2 if high == "auto" else high
    if name == "cispo":
        return -ratio.clamp(max=5).detach() * advantage * now
    if name == "gspo":
        ratio, low, high = ratio.prod() ** (1 / len(now)), 3e-4, 4e-4
    if name == "rloo":
        ratio = ratio.prod()
    gain = torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    if train and train.dual_clip and advantage < 0:
        gain = gain.clamp(min=train.dual_clip * advantage)
    return -gain.expand_as(now)


def backward(model, groups, temperature=1.0, config=None, start=None, first=None):
    """Leave one step's gradient on the model, and return its loss. `start` is the KL reference."""
    train = config and config.train
    name, terms = train.loss if train else "dapo", []
    kind = train.advantage if train and train.advantage != "auto" else name
    teacher = train and train.teacher and load_model(train.teacher)
    for group in groups:
        for sample, advantage in zip(group, advantages(kind, group).tolist(), strict=True):
            if (
                train
                and train.mask_truncated
                and sample["completion_ids"][-1] not in model.generation_config.eos_token_id
            ):
                continue
            # One that was lost before its first turn counts in the baseline alone.
            if not sample["completion_ids"]:
                continue
            now = logprobs(model, sample, temperature)
            sampled = torch.cat([own(s, torch.tensor(s["logprobs"])) for s in sequences(sample)])
            if teacher:
                gap = logprobs(teacher, sample, temperature).detach() - sampled
                advantage = advantage + train.teacher_coef * gap
            old = (
                logprobs(first, sample, temperature).detach()
                if train and train.importance_cap
                else None
            )
            terms.append(sample_loss(train, now, sampled, advantage, old))
            if train and train.entropy_coef:
                every = torch.distributions.Categorical(
                    logits=distributions(model, sample, temperature)
                )
                terms[-1] = terms[-1] - train.entropy_coef * own(sample, every.entropy())
            if train and train.kl_coef:
                gap = logprobs(start, sample, temperature).detach() - now
                terms[-1] = (
                    terms[-1] + train.kl_coef * (gap.exp() - gap - 1) * (now - sampled).exp()
                )
    if name in ("grpo", "gspo", "rloo"):
        loss = torch.stack([each.mean() for each in terms]).mean()
    elif name == "dr_grpo":
        loss = torch.cat(terms).sum() / (len(terms) * config.rollout.max_new_tokens)
    else:
        loss = torch.cat(terms).mean()
    model.zero_grad()
    loss.backward()
    return loss.item()


@dataclass
class Step:
    loss: float
    grad_norm: float
    clipped_gradient: dict


def replay(config, samples, rates=None):
    """Train on a run's samples. Returns each step, and the model at each version."""
    model, train = load_model(config.model.name), config.train
    model = with_adapter(model, config) if config.lora.rank else model
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(
        trained.values(),
        lr=train.learning_rate,
        weight_decay=train.weight_decay,
        betas=train.betas,
        eps=train.eps,
    )
    steps, versions, size = [], [copy.deepcopy(model)], config.rollout.samples_per_prompt
    for _, of_step in groupby(episodes(samples), key=lambda sample: sample["step"]):
        if config.rollout.order == "first_done" and jobs.checkpoint(config, len(steps)).exists():
            # AdamW magnifies rounding in a tiny gradient, now and then by a lot, and here timing
            # picks the samples. So each step is checked, and the next starts from the run's result.
            saved = jobs.saved(config, len(steps), "master")
            assert distance(saved, trained) < 1e-3
            for each in (model, versions[-1]):
                each.load_state_dict(saved, strict=False)
        batch = list(of_step)
        std = torch.tensor([sample["reward"] or 0 for sample in batch], dtype=torch.float64).std()
        batch = [sample | {"step_std": std} for sample in batch]
        groups = [batch[start : start + size] for start in range(0, len(batch), size)]
        optimizer.param_groups[0]["lr"] = rates[len(steps)] if rates else train.learning_rate
        part, losses, norms = len(groups) // train.updates_per_step, [], []
        for start in [*range(0, len(groups), part)] * train.epochs:
            own_part, temperature = groups[start : start + part], config.rollout.temperature
            losses.append(backward(model, own_part, temperature, config, versions[0], versions[-1]))
            norms.append(
                torch.nn.utils.clip_grad_norm_(trained.values(), train.max_grad_norm).item()
            )
            gradient = {name: parameter.grad.clone() for name, parameter in trained.items()}
            optimizer.step()
        steps.append(Step(fmean(losses), fmean(norms), gradient))
        versions.append(copy.deepcopy(model))
    return steps, versions


def check_run(config, steps, versions, tolerance=2e-5, sampler_tolerance=1e-4):
    """Each step had the replay's gradient, and each sample is by the version stamped on it."""
    assert len(steps) == config.steps
    for expected, line in zip(steps, jobs.metrics(config), strict=True):
        assert line["loss"] == pytest.approx(expected.loss, abs=1e-5)
        assert line["grad_norm"] == pytest.approx(expected.grad_norm, rel=tolerance, abs=1e-9)
        if line["trainers"] and config.train.updates_per_step * config.train.epochs == 1:
            applied = jobs.applied_gradient(config, line["step"])
            assert distance(applied, expected.clipped_gradient) < tolerance
    trained = {n: p for n, p in versions[-1].named_parameters() if p.requires_grad}
    assert distance(jobs.saved(config, config.steps, "master"), trained) < 50 * tolerance
    for sample in jobs.samples(config):
        stamps, oldest = sample["token_versions"], sample["policy_version"]
        if not stamps:
            assert "lost" in sample
            continue
        if config.rollout.order == "fixed":
            assert set(stamps) == {oldest} == {max(0, sample["step"] - config.rollout.lag)}
        assert stamps == sorted(stamps)
        assert (
            sample["step"] - config.rollout.max_age
            <= oldest
            == stamps[0]
            <= stamps[-1]
            <= sample["step"]
        )
        # What an environment says first may be older than any token that the model has drawn.
        drawn_by = own(sample, torch.tensor(stamps))
        expected = logprobs(versions[drawn_by[0]], sample, config.rollout.temperature)
        stored = own(sample, torch.tensor(sample["logprobs"]))
        # Later versions went on from this one's cache. test_engines.py checks their tokens.
        is_first = drawn_by == drawn_by[0]
        assert (stored - expected)[is_first].abs().max() < sampler_tolerance


def distance(found, expected):
    """The relative distance between two sets of named tensors."""
    assert found.keys() == expected.keys()
    error = sum((found[name] - expected[name]).double().square().sum() for name in expected)
    return (error / sum(t.double().square().sum() for t in expected.values())).sqrt().item()


def check_tool_turns(config):
    """What follows each turn of tiny.py's `tools` model is masked, and answers its calls."""
    tokenizer, turns = AutoTokenizer.from_pretrained(config.model.name), []
    for sample in jobs.samples(config):
        pairs = groupby(
            zip(sample["completion_ids"], sample["tool_mask"], strict=True), lambda p: p[1]
        )
        parts = [tokenizer.decode([token for token, _ in part]) for _, part in pairs]
        for turn, output in zip(parts[::2], parts[1::2], strict=False):
            sums = [int(a) + int(b) for a, b in re.findall(r'"a": (\d), "b": (\d)', turn)]
            assert sums
            assert output == "".join(f"[tool]{each}</s>" for each in sums) + "[assistant]"
        assert len(parts) % 2
        assert len(sample["completion_ids"]) <= config.rollout.max_new_tokens
        turns.append(len(parts[::2]))
    assert set(turns) == {1, 2, 3}

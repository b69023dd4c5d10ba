"""GRPO and its kin as a textbook has them: one process, one sample at a time, and no rankshift."""

import copy
import re
import runpy
from dataclasses import dataclass
from itertools import groupby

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


def logprobs(model, sample, temperature=1.0):
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    every = torch.log_softmax(logits / temperature, dim=-1)[range(len(completion)), completion]
    return own(sample, every)


def advantages(name, rewards):
    if name.endswith(":above_median"):
        return rewards - rewards.quantile(0.5)
    if name == "rloo":
        return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)
    return (rewards - rewards.mean()) / (1 if name == "dr_grpo" else rewards.std() + 1e-4)


def sample_loss(train, now, sampled, advantage):
    """A value for each token, before any KL term."""
    name, high = (train.loss, train.clip_high) if train else ("dapo", "auto")
    if ":" in name:
        file, function = name.split(":")
        return runpy.run_path(file)[function](now, advantage)
    if train and train.importance_cap:
        weight = (now - sampled).exp().clamp(max=train.importance_cap).detach()
        return -weight * advantage * (now - now.detach()).exp()
    ratio, low, high = (now - sampled).exp(), 0.2, 0.2 if high == "auto" else high
    if name == "cispo":
        return -ratio.clamp(max=5).detach() * advantage * now
    if name == "gspo":
        ratio, low, high = ratio.prod() ** (1 / len(now)), 3e-4, 4e-4
    if name == "rloo":
        ratio = ratio.prod()
    return -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage).expand_as(now)


def backward(model, groups, temperature=1.0, config=None, start=None):
    """Leave one step's gradient on the model, and return its loss. `start` is the KL reference."""
    train = config and config.train
    name, terms = train.loss if train else "dapo", []
    kind = train.advantage if train and train.advantage != "auto" else name
    for group in groups:
        rewards = torch.tensor([sample["reward"] for sample in group], dtype=torch.float64)
        for sample, advantage in zip(group, advantages(kind, rewards).tolist(), strict=True):
            if (
                train
                and train.mask_truncated
                and sample["completion_ids"][-1] not in model.generation_config.eos_token_id
            ):
                continue
            now = logprobs(model, sample, temperature)
            sampled = own(sample, torch.tensor(sample["logprobs"]))
            terms.append(sample_loss(train, now, sampled, advantage))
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
        trained.values(), lr=train.learning_rate, weight_decay=train.weight_decay
    )
    steps, versions, size = [], [copy.deepcopy(model)], config.rollout.samples_per_prompt
    for _, of_step in groupby(samples, key=lambda sample: sample["step"]):
        batch = list(of_step)
        groups = [batch[start : start + size] for start in range(0, len(batch), size)]
        loss = backward(model, groups, config.rollout.temperature, config, versions[0])
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), train.max_grad_norm)
        gradient = {name: parameter.grad.clone() for name, parameter in trained.items()}
        steps.append(Step(loss, norm.item(), gradient))
        optimizer.param_groups[0]["lr"] = rates[len(steps) - 1] if rates else train.learning_rate
        optimizer.step()
        versions.append(copy.deepcopy(model))
    return steps, versions


def check_run(config, steps, versions, tolerance=2e-5, sampler_tolerance=1e-4):
    """Each step had the replay's gradient, and each sample is by the version stamped on it."""
    assert len(steps) == config.steps
    for expected, line in zip(steps, jobs.metrics(config), strict=True):
        assert line["loss"] == pytest.approx(expected.loss, abs=1e-5)
        assert line["grad_norm"] == pytest.approx(expected.grad_norm, rel=tolerance, abs=1e-9)
        if line["trainers"]:
            applied = jobs.applied_gradient(config, line["step"])
            assert distance(applied, expected.clipped_gradient) < tolerance
    for sample in jobs.samples(config):
        stamps, oldest = sample["token_versions"], sample["policy_version"]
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
        expected = logprobs(versions[oldest], sample, config.rollout.temperature)
        stored = own(sample, torch.tensor(sample["logprobs"]))
        # Later versions went on from this one's cache. test_engines.py checks their tokens.
        is_first = own(sample, torch.tensor(stamps) == oldest)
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

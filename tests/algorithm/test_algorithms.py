"""Each preset's loss and gradient on fixed tensors, against TRL's own `_compute_loss`."""

import re
from collections import defaultdict
from types import SimpleNamespace as Namespace

import pytest
import torch

import jobs
from groups import group_of, micro_batches, sample_of
from rankshift.algorithm.presets import Algorithm
from rankshift.train.objective import Objective

LENGTHS = torch.tensor([1, 2, 3, 10, 5, 8, 10, 4, 6, 2, 9, 7])
REWARDS = torch.tensor([[1, 0, 0.5, 2], [0, 0, 1, 0], [1, 1, 1, 1]], dtype=torch.float64)
CENTERED = REWARDS - REWARDS.mean(1, keepdim=True)
NORMALIZED = CENTERED / (REWARDS.std(1, keepdim=True) + 1e-4)
LEAVE_ONE_OUT = REWARDS - (REWARDS.sum(1, keepdim=True) - REWARDS) / 3
TRL = {
    "dapo": ({}, NORMALIZED),
    "grpo": ({"loss_type": "grpo"}, NORMALIZED),
    "dr_grpo": ({"loss_type": "dr_grpo"}, CENTERED),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence"}
        | {"epsilon_low": 3e-4, "epsilon_high": 4e-4},
        NORMALIZED,
    ),
    "cispo": ({"loss_type": "cispo", "epsilon_high": 5.0}, NORMALIZED),
    "rloo": ({}, LEAVE_ONE_OUT),
}
# Our overrides, and TRL's settings for the same.
OPTIONS = {
    "alone": ([], {}),
    "KL": (["train.kl_coef=0.3"], {"beta": 0.3}),
    "plain KL": (["train={kl_coef: 0.3, kl_times_ratio: false}"], {"beta": 0.3, "biased": True}),
    "asymmetric": (["train.clip_high=0.28"], {"epsilon_high": 0.28}),
    "truncated weights": (["train.importance_cap=1.5"], {"use_vllm": True}),
    "cut off": (["train.mask_truncated=true"], {"masks": True}),
    "tools": ([], {"tools": True}),
    "dual clip": (["train.dual_clip=1.3"], {"delta": 1.3}),
    "entropy": (["train.entropy_coef=0.2"], {"entropy_coef": 0.2}),
}


def fixed_tensors():
    generator = torch.Generator().manual_seed(0)
    logprobs = -3 * torch.rand(12, 10, generator=generator) - 0.1
    sampled, reference = logprobs + 0.3 * torch.randn(2, 12, 10, generator=generator)
    sampled[3, 1] -= 2
    is_models = torch.rand(12, 10, generator=generator) < 0.7
    is_models[:, 0] = True
    return logprobs.requires_grad_(), sampled, reference, is_models


def entropy_of(logprobs):
    """Any smooth function will do, since both sides are given it."""
    return logprobs.square()


def trl_loss(name, settings):
    from trl import GRPOTrainer, RLOOTrainer  # not at the top, which every suite would pay for

    (logprobs, sampled, reference, is_models), (preset, advantages) = fixed_tensors(), TRL[name]
    settings = {"loss_type": "dapo", "importance_sampling_level": "token"} | preset | settings
    if name == "cispo" and settings["epsilon_high"] < 1:
        settings["epsilon_high"] += 1
    mask = torch.arange(10) < LENGTHS[:, None]
    mask &= (LENGTHS[:, None] < 10) | ("masks" not in settings)
    mask &= is_models | ("tools" not in settings)
    trainer = Namespace(
        **{"epsilon_low": 0.2, "epsilon_high": 0.2, "beta": 0.0, "use_vllm": False} | settings,
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, entropy_of(logprobs), None),
        args=Namespace(
            delta=settings.get("delta"), use_bias_correction_kl="biased" not in settings
        ),
        model=Namespace(training=False),
        accelerator=Namespace(
            device="cpu", num_processes=1, gather=torch.atleast_1d, reduce=lambda t, **_: t
        ),
        _metrics={"eval": defaultdict(list)},
        aux_loss_enabled=False,
        _entropy_bonus_enabled="entropy_coef" in settings,
        use_adaptive_entropy=False,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_min=None,
        vllm_importance_sampling_clip_max=1.5,
        max_completion_length=10,
    )
    inputs = {
        **dict.fromkeys(("prompt_ids", "prompt_mask"), torch.ones(12, 1)),
        "completion_ids": mask.long(),
        "completion_mask": mask.long(),
        "advantages": advantages.flatten().float(),
        "old_per_token_logps": None if trainer.use_vllm else sampled,
        "old_logps": (sampled * mask).sum(1),
        "ref_per_token_logps": reference,
        "sampling_per_token_logps": sampled,
        "num_items_in_batch": mask.sum(),
    }
    loss = (RLOOTrainer if name == "rloo" else GRPOTrainer)._compute_loss(trainer, None, inputs)
    loss.backward()
    # TRL's RLOO keeps a constant for each masked sample, which has no gradient.
    constant = -(inputs["advantages"] * ~mask.any(1)).mean() * (name == "rloo")
    return (loss - constant).item(), logprobs.grad


def our_loss(config, with_tools, budget):
    logprobs, sampled, reference, is_models = fixed_tensors()
    samples = [
        sample_of([row] * n, sampled[row, :n].tolist(), n < 10, reward=reward)
        for row, (n, reward) in enumerate(
            zip(LENGTHS.tolist(), REWARDS.flatten().tolist(), strict=True)
        )
    ]
    for row, sample in enumerate(samples if with_tools else ()):
        (sequence,) = sample.sequences
        sequence.tokens["trained"] = is_models[row, : len(sequence)].bool().numpy()
    groups = [group_of([0], samples[at : at + 4]) for at in (0, 4, 8)]
    algorithm, loss = Algorithm.of(config), 0
    for pieces in micro_batches(groups, algorithm, budget):
        places = [
            (s.ids[0], at) for p in pieces for s in p.sequences for at in s.trained.nonzero()[0]
        ]
        index = tuple(torch.tensor(places).t())
        found = torch.stack([logprobs[index], entropy_of(logprobs)[index]], dim=1)
        given = found, {"reference": reference[index]} if algorithm.kl_coef else {}
        loss = loss + Objective(algorithm, {})(pieces, *given)[0]
    (loss := loss / sum(map(algorithm.divisor, groups))).backward()
    return loss.item(), logprobs.grad


@pytest.mark.parametrize(
    ("name", "option"),
    [
        (name, option)
        for name in TRL
        for option in OPTIONS
        # TRL's RLOO has no importance weights, and its KL term is part of the reward.
        if name != "rloo" or not ("KL" in option or "weights" in option)
        # Its entropy bonus is always a mean over tokens, and only PPO's clip has a second side.
        if name == "dapo" or option not in ("entropy", "dual clip")
    ],
)
def test_a_preset_has_trls_loss_and_gradient_in_any_split(make_config, name, option):
    overrides, settings = OPTIONS[option]
    config = make_config(f"train.loss={name}", *overrides)
    expected_loss, expected = trl_loss(name, settings)
    assert expected.abs().max() > 1e-3
    for budget in (1, 4096):
        loss, gradient = our_loss(config, "tools" in settings, budget)
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        assert (gradient - expected).abs().max() < 1e-5 * min(1, expected.abs().max())


@pytest.mark.parametrize(
    ("theirs", "preset", "settings"),
    [
        (
            "TRL's `importance_sampling_level: sequence`",
            "dapo",
            {"importance_sampling_level": "sequence"},
        ),
        ("TRL's `loss_type: cispo`, `epsilon_high: 5`", "cispo", {}),
        # verl 0.9's losses, spelled in TRL's settings.
        ("verl's `algorithm.adv_estimator: grpo`", "dapo", {"delta": 3}),
        (
            "verl's `actor.policy_loss.loss_mode: gspo`",
            "grpo",
            {"importance_sampling_level": "sequence"},
        ),
    ],
)
def test_the_guide_to_migrating_gives_their_gradient(make_config, theirs, preset, settings):
    page = (jobs.ROOT / "docs/migrating.md").read_text()
    ours = re.search(rf"^\| {re.escape(theirs)} \| `({{.*?}})`", page, re.MULTILINE)[1]
    _, gradient = our_loss(make_config(f"train={ours}"), False, 1000)
    torch.testing.assert_close(gradient, trl_loss(preset, settings)[1], atol=1e-6, rtol=1e-5)

"""Jobs with presets, a KL term, tools, LoRA and evaluation, against reference.py and each other."""

import json
from functools import cache
from itertools import combinations, groupby
from pathlib import Path
from statistics import mean

import pandas
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jobs
import rankshift
import reference
import tiny
from rankshift.config.learning import PRESETS
from rankshift.report.page import write_report
from rankshift.storage.run_folder import RunFolder

pytestmark = [pytest.mark.engines, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]
OWN = jobs.TESTS / "own_work"
THREE = "ranks={policy: scripted, script: [3]}"
LORA = "lora={rank: 4, alpha: 8}", "train.learning_rate=1e-2"
# Each runs on 1 and on 3 workers. Every preset has another option beside it.
CASES = {
    "grpo": ("llama", "train={loss: grpo, kl_coef: 0.5}", THREE),
    "dapo": ("llama", "train={clip_high: 0.28, mask_truncated: true}", THREE),
    "dr_grpo": ("llama", "train={loss: dr_grpo, importance_cap: 1.02}", THREE),
    "gspo": ("llama", "train.loss=gspo", THREE),
    "cispo": ("llama", "train.loss=cispo", THREE),
    "rloo": ("llama", "train.loss=rloo", THREE),
    "tools": ("tools", *tiny.WITH_TOOLS),
    "LoRA": ("gpt2", *LORA, "train.kl_coef=0.5", "steps=3"),
}


def evaluations(config):
    return list(map(json.loads, Path(config.output, "eval.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    held_out = tiny.save_prompts(folder / "held-out.jsonl", rows=5)
    evaluation = f"eval={{path: {held_out}, every: 2, samples_per_prompt: 3, pass_threshold: 0.6}}"

    def make(model, *overrides, workers=3):
        common = (
            "reproducible=true",
            "steps=2",
            "rollout.max_new_tokens=5",
            "checkpoint={every: 1, keep: 9}",
        )
        alone = ["ranks.policy=elastic"] * (workers == 1)
        return make_config(*common, *overrides, *alone, model=model)

    runs = {(name, n): make(*case, workers=n) for name, case in CASES.items() for n in (1, 3)}
    runs["LoRA", 1] = rankshift.load_config(runs["LoRA", 1], ["lora.export=adapter"])
    runs["tools", 3] = rankshift.load_config(runs["tools", 3], [evaluation])
    trackers = "tracking.report_to=[tensorboard, wandb]"
    runs["eval", 3] = make("llama", evaluation, "steps=3", "rollout.lag=2")
    runs["eval", 1] = make("llama", evaluation, "steps=3", "rollout.lag=2", trackers, workers=1)
    runs["not finite", 3] = make(
        "llama",
        f"train.loss={OWN}/losses.py:fails_without_advantages",
        f"rewards={tiny.REWARDS}:flat_in_step_1",
        "steps=3",
    )
    runs["one of four", 1] = make(
        "llama",
        f"train={{loss: {OWN}/losses.py:fails_without_advantages, updates_per_step: 4}}",
        f"rewards={tiny.REWARDS}:flat_for_row_0",
        "rollout.prompts_per_step=4",
        "data.shuffle=false",
        "steps=1",
    )
    runs["cap of 1", 1] = make(
        "llama", f"rewards={tiny.REWARDS}:constant", "rollout.max_new_tokens=1"
    )
    pandas.read_json(OWN / "verl.jsonl", lines=True, dtype=False).to_parquet(
        folder / "verl.parquet"
    )
    runs["verl", 1] = make(
        "llama", f"data.path={folder}/verl.parquet", f"rewards={OWN}/verl_reward.py:compute_score"
    )
    functions = [
        {"function": f"{OWN}/trl_rewards.py:{name}", "weight": weight}
        for name, weight in (("longer", 1), ("judge", 0.5))
    ]
    runs["TRL", 1] = make("llama", f"data.path={OWN}/trl.jsonl", f"rewards={json.dumps(functions)}")

    def of(workers):
        return [config for (_, n), config in runs.items() if n == workers]

    halves = [rankshift.load_config(runs[name, 1], ["steps=1"]) for name in ("eval", "LoRA")]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(folder))
        output = jobs.run_together(3, [*halves, *of(3)]), jobs.run_together(1, of(1))
    return runs | {"output": "".join(output)}


@pytest.fixture(scope="module")
def replayed(runs):
    return cache(lambda *key: reference.replay(runs[key], jobs.samples(runs[key])))


@pytest.mark.parametrize("name", CASES)
def test_one_and_three_workers_learn_the_same_bits(runs, name):
    assert jobs.learned(runs[name, 1])[1:] == jobs.learned(runs[name, 3])[1:]
    steps = runs[name, 1].steps
    one, three = (jobs.saved(runs[name, workers], steps, "master") for workers in (1, 3))
    assert all(torch.equal(one[key], three[key]) for key in one)
    if name in PRESETS:
        assert max(line["trainers"] for line in jobs.metrics(runs[name, 3])) == 3


@pytest.mark.parametrize("name", CASES)
def test_each_step_is_that_of_one_plain_process(runs, replayed, name):
    # The wider model's weights drift further from the replay's.
    reference.check_run(runs[name, 3], *replayed(name, 3), 1e-4 if name == "tools" else 2e-5)


def test_tools_answer_each_call_and_their_output_is_masked(runs):
    reference.check_tool_turns(runs["tools", 3])


def test_only_the_adapter_has_optimizer_state(runs, replayed):
    state = jobs.saved(runs["LoRA", 3], 3, "exp_avg")
    assert all("lora_" in name for name in state)
    # Two layers, each with four linear maps: 32 to 96, 32 to 32, 32 to 128 and 128 to 32.
    assert sum(tensor.numel() for tensor in state.values()) == 2 * 4 * (128 + 64 + 160 + 160)


def test_the_adapter_is_exported_alone_or_merged(runs, replayed):
    import peft

    config, ids = runs["LoRA", 3], torch.tensor([[1, 50, 60, 70]])
    expected = replayed("LoRA", 3)[1][-1](ids).logits
    assert not torch.allclose(
        reference.load_model(config.model.name)(ids).logits, expected, atol=1e-2
    )
    merged = reference.load_model(f"{config.output}/model")
    assert not any("lora" in name for name in merged.state_dict())
    alone = Path(runs["LoRA", 1].output, "model")
    assert not (alone / "model.safetensors").exists()
    beside = peft.AutoPeftModelForCausalLM.from_pretrained(f"{config.output}/adapter")
    for model in (merged, beside, reference.load_model(alone)):
        assert torch.allclose(model(ids).logits, expected, atol=1e-4)


def test_evaluation_samples_the_named_versions_and_gives_pass_at_k(runs, replayed):
    config, versions = runs["eval", 3], replayed("eval", 3)[1]
    status, printed = jobs.cli("samples", "--eval", config.output)
    samples, lines = list(map(json.loads, printed.splitlines())), evaluations(config)
    assert (status, [line["step"] for line in lines]) == (0, [0, 2, 3])
    for line, (version, of_version) in zip(
        lines, groupby(samples, lambda s: s["step"]), strict=True
    ):
        found = list(of_version)
        assert [sample["row"] for sample in found] == sorted(3 * list(range(5)))
        for sample in found:
            expected = reference.logprobs(versions[version], sample).tolist()
            assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)
        assert line["eval_reward"] == pytest.approx(mean(sample["reward"] for sample in found))
        passed = [[s["reward"] >= 0.6 for s in found[at : at + 3]] for at in range(0, 15, 3)]
        for k in (1, 2, 3):
            draws = [any(draw) for group in passed for draw in combinations(group, k)]
            assert line[f"eval_pass@{k}"] == pytest.approx(mean(draws))
    assert lines[0]["eval_pass@1"] < lines[0]["eval_pass@3"]


def test_evaluation_is_the_same_after_a_resume_on_other_workers(runs):
    first, where_it_ended, *rest = evaluations(runs["eval", 1])
    assert (where_it_ended["step"], [first, *rest]) == (1, evaluations(runs["eval", 3]))
    assert evaluations(runs["tools", 3])[0]["eval_tools/call_frequency"] > 0


def test_the_report_has_the_held_out_curve(runs, tmp_path):
    write_report(
        [RunFolder(runs[name, 3].output) for name in ("eval", "grpo")], tmp_path / "a.html"
    )
    assert "<h2>Held-out reward</h2>" in (tmp_path / "a.html").read_text()


def test_trackers_get_every_step_once_under_trls_names(runs):
    config = runs["eval", 1]
    events = EventAccumulator(f"{config.output}/logs/tensorboard").Reload()
    for tag, lines, key in (
        ("train/rewards/checksum/mean", jobs.metrics(config), "reward"),
        ("eval/pass@2", evaluations(config), "eval_pass@2"),
    ):
        assert [event.step for event in events.Scalars(tag)] == [line["step"] for line in lines]
        assert [e.value for e in events.Scalars(tag)] == pytest.approx(
            [line[key] for line in lines]
        )
    first, second = sorted(Path(config.output).glob("wandb/offline-run-*/run-*.wandb"))
    assert first.name == second.name
    assert repr(jobs.metrics(config)[-1]["reward"]).encode() in second.read_bytes()
    assert "goes on without it" not in runs["output"]


def test_a_loss_of_ones_own_is_learned_and_a_gradient_that_is_not_finite_never_reaches_the_weights(
    runs,
):
    config = runs["not finite", 3]
    assert runs["output"].count("in step 2/3, the loss or its gradient is not finite") == 1
    assert [line["grad_norm"] is None for line in jobs.metrics(config)] == [False, True, False]
    for kind in ("master", "exp_avg"):
        assert reference.distance(jobs.saved(config, 2, kind), jobs.saved(config, 1, kind)) == 0
    steps, versions = reference.replay(config, [s for s in jobs.samples(config) if s["step"] != 1])
    assert jobs.metrics(config)[2]["loss"] == pytest.approx(steps[1].loss, abs=1e-5)
    expected = dict(versions[-1].named_parameters())
    assert reference.distance(jobs.saved(config, 3, "master"), expected) < 1e-4


def test_one_update_of_four_that_is_not_finite_is_named_and_the_others_are_reported(runs):
    config = runs["one of four", 1]
    assert "is not finite in 1 of the 4 updates. Only the others were applied." in runs["output"]
    assert "in step 1/1, the loss or its gradient is not finite, so" not in runs["output"]
    others = rankshift.load_config(
        config, ["rollout.prompts_per_step=3", "train.updates_per_step=3"]
    )
    (step,), _ = reference.replay(others, [s for s in jobs.samples(config) if s["row"]])
    (line,) = jobs.metrics(config)
    assert line["skipped_updates"] == 1
    assert [line["loss"], line["grad_norm"]] == pytest.approx([step.loss, step.grad_norm], rel=1e-3)


def test_a_cap_of_one_token_gets_one_warning_with_both_shares(runs):
    cut = jobs.metrics(runs["cap of 1", 1])[0]["completions/clipped_ratio"]
    warning = f"{cut:.0%} of the samples were cut off, and 100% of the groups have no variance"
    assert (cut > 0.5, runs["output"].count(warning)) == (True, 1)


def test_trls_rewards_and_data_run_unchanged(runs):
    samples, lines = jobs.samples(runs["TRL", 1]), jobs.metrics(runs["TRL", 1])
    for sample in samples:
        judged = 0 if sample["row"] else sample["step"] + 1
        assert sample["reward"] == len(sample["completion"]) + 0.5 * judged
    assert [line["rewards/judge/mean"] for line in lines] == [1, 2]
    assert lines[0]["rewards/longer/mean"] == pytest.approx(
        mean(len(s["completion"]) for s in samples[:15])
    )
    assert lines[0]["judged"] == 3


def test_verls_reward_and_data_run_unchanged(runs):
    for sample in jobs.samples(runs["verl", 1]):
        assert (
            sample["reward"] == (7, 12)[sample["row"]] + len(sample["completion"]) + sample["row"]
        )
    assert jobs.metrics(runs["verl", 1])[0]["rewards/compute_score/known"] == 1


@pytest.mark.long
@pytest.mark.parametrize("setting", [*(f"train.loss={name}" for name in PRESETS), "lora.rank=8"])
def test_each_preset_learns_the_demo_task(tmp_path, setting):
    rate = ["train.learning_rate=1e-3"] * ("lora" in setting)
    status, output = jobs.cli("demo", setting, *rate, "reproducible=true", cwd=tmp_path)
    assert status == 0, output
    rewards = [
        m["reward"] for m in jobs.metrics(rankshift.load_config(tmp_path / "runs/demo/config.yaml"))
    ]
    print(f"{setting}: {rewards[0]:.2f} -> {mean(rewards[-5:]):.2f}")
    assert rewards[0] < 0.3
    assert mean(rewards[-5:]) > 0.8

"""Supervised jobs: TRL's loss and gradient, a start for RL, and any sharding."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import chat_templates
import jobs
import rankshift
import standin
import tiny
from chat_templates import SOURCES, call, tool
from rankshift.processes import clean_environment

ROWS = 6


def words(rng):
    return " ".join(rng.choices(["tool", "the", "message", "é", "42", "{x}"], k=rng.randint(1, 9)))


def say(role, rng, **more):
    return {"role": role, "content": words(rng), **more}


def with_calls(rng):
    calls = [call("add", a=rng.randrange(99), b=2)]
    turns = [say("assistant", rng, tool_calls=calls), say("tool", rng), say("assistant", rng)]
    messages = [say("user", rng), *turns, say("user", rng), say("assistant", rng)]
    return {"messages": messages, "tools": json.dumps([tool("add", a="integer", b="integer")])}


def thinking(rng):
    turns = [say("assistant", rng, reasoning_content=words(rng)) for _ in range(2)]
    return {"messages": [say("user", rng), turns[0], say("user", rng), turns[1]]}


FORMS = {
    "text": lambda rng: {"prompt": words(rng) + rng.choice([":", " "]), "completion": words(rng)},
    "chat": lambda rng: {"prompt": [say("user", rng)], "completion": [say("assistant", rng)]},
    "calls": with_calls,
}


def rows_of(form):
    rng = random.Random(0)
    return [FORMS[form](rng) for _ in range(ROWS)]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights under Qwen 3's published template."""
    folder = chat_templates.save_tokenizer(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>", pad_token="</s>")
    tokenizer.chat_template = SOURCES["qwen3"]
    tokenizer.save_pretrained(folder)
    sizes = tiny.SHARING["llama"][1] | {"attention_dropout": 0.0, "initializer_range": 0.1}
    ends = {"eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes, **ends)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def make(model, tmp_path_factory):
    """Gives a run's config. By default it trains on all forms, and holds out a set of each."""
    folder = tmp_path_factory.mktemp("rows")
    sets = {form: {"path": save(folder / f"{form}.jsonl", rows_of(form))} for form in FORMS}
    rng = random.Random(1)
    mixed = save(folder / "mixed.jsonl", [make(rng) for make in [*FORMS.values(), thinking] * 3])

    def make(*overrides, form=None):
        values = {
            "output": tmp_path_factory.mktemp("run") / "run",
            "steps": 1 if form else 3,
            "model": {"name": model},
            "data": sets.get(form, {"path": mixed}),
            "rollout": {"prompts_per_step": ROWS},
            "train": {"loss": "sft", "learning_rate": 1e-2, "eps": 1e-6},
            "eval": {} if form else {"sets": sets, "every": 2},
            "offload": {"subgroup_size": 4096},
        }
        return rankshift.load_config(values, overrides)

    return make


@pytest.fixture(scope="module")
def runs(make, tmp_path_factory):
    runs = {form: make("train.max_grad_norm=null", form=form) for form in FORMS}
    runs["mixed"] = make()
    runs["rl"] = make(
        *("train.loss=dapo", f"rewards={tiny.REWARDS}:checksum", "rollout.max_new_tokens=4"),
        f"data.path={tiny.save_prompts(tmp_path_factory.mktemp('prompts') / 'prompts.jsonl')}",
        *(f"checkpoint.start_from={runs['mixed'].output}", "steps=4", "eval=null"),
    )
    jobs.run_together(1, runs.values())
    return runs


def evaluations(config):
    lines = Path(config.output, "eval.jsonl").read_text().splitlines()
    return {line["step"]: line for line in map(json.loads, lines)}


def by_trl(folder, form, scratch):
    """The loss that SFTTrainer gives all of a form's rows as one batch, and its gradient."""
    settings = SFTConfig(
        output_dir=scratch,
        per_device_train_batch_size=ROWS,
        assistant_only_loss=form == "calls",
        max_length=None,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    rows = Dataset.from_list(rows_of(form), on_mixed_types="use_json")
    trainer = SFTTrainer(str(folder), args=settings, train_dataset=rows)
    (batch,) = trainer.get_train_dataloader()
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    return loss.item(), {name: each.grad for name, each in trainer.model.named_parameters()}


@pytest.mark.parametrize("form", FORMS)
def test_the_loss_the_gradient_and_the_held_out_loss_are_trls(
    runs, model, form, tmp_path, monkeypatch
):
    # With a launcher's variables, which other tests may leave, accelerate would look for ranks.
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    loss, gradient = by_trl(model, form, tmp_path)
    assert jobs.metrics(runs[form])[0]["loss"] == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(jobs.applied_gradient(runs[form], 0), gradient, atol=1e-6, rtol=1e-4)
    assert evaluations(runs["mixed"])[0][f"eval_{form}_loss"] == pytest.approx(loss, rel=1e-5)
    trained, _ = by_trl(Path(runs["mixed"].output, "model"), form, tmp_path)
    assert evaluations(runs["mixed"])[3][f"eval_{form}_loss"] == pytest.approx(trained, rel=1e-5)
    assert trained < loss - 0.1


def test_rows_share_a_pass_and_their_list_of_tools(runs):
    spans = jobs.read(runs["calls"], "trace.json")["traceEvents"]
    ((computed,),) = [span["args"]["seats"] for span in spans if "seats" in span.get("args", {})]
    assert computed < 0.6 * jobs.metrics(runs["calls"])[0]["num_tokens"]


def test_rl_samples_from_the_supervised_weights_and_starts_adamw_anew(runs):
    config = runs["rl"]
    trained = AutoModelForCausalLM.from_pretrained(Path(runs["mixed"].output, "model"))
    sample = jobs.samples(config)[0]
    ids = torch.tensor(sample["prompt_ids"] + sample["completion_ids"])
    logprobs = trained(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
    expected = logprobs[-len(sample["logprobs"]) :, 0].tolist()
    assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)
    # After one update from nothing, the moments are 0.1 of the gradient and 0.001 of its square.
    squares = {name: 0.1 * each**2 for name, each in jobs.saved(config, 4, "exp_avg").items()}
    torch.testing.assert_close(jobs.saved(config, 4, "exp_avg_sq"), squares, atol=1e-12, rtol=1e-4)
    assert [line["step"] for line in jobs.metrics(config) if "reward" in line] == [3]


@pytest.mark.long
@pytest.mark.parametrize("device", ["CPU", "stand-in"])
def test_shards_a_kill_and_an_adapter_change_nothing_that_is_learned(make, device, monkeypatch):
    exact = ("reproducible=true", "train.updates_per_step=2", "checkpoint.every=1")
    lora = ("lora.rank=4", "train.micro_batch_tokens=700")
    whole = {"exact": make(*exact), "lora": make(*lora), "packed": make()}
    killed = make(*exact)
    sharded = {
        "exact": rankshift.load_config(killed, ["train.shards=3"]),
        "lora": make(*lora, "train.shards=3"),
        # One rank is spare, and the rows with tools are split over two.
        "packed": make("train={shards: 2, max_rank_tokens: 300}"),
    }
    if device == "stand-in":
        for name, value in standin.environment(3).items():
            monkeypatch.setenv(name, value)
        del sharded["lora"], sharded["packed"], whole["lora"], whole["packed"]
    jobs.run_together(1, whole.values())
    fault = "rankshift.worker.loop:Worker.train=kill in step 2"
    _, printed = jobs.finish(jobs.start_ranks(2, [killed], fault))
    assert 0 < len(jobs.metrics(killed)) < killed.steps, printed
    jobs.run_together(3, sharded.values(), timeout=900)
    assert jobs.learned(sharded["exact"]) == jobs.learned(whole["exact"])
    assert evaluations(sharded["exact"]) == evaluations(whole["exact"])
    for name, config in sharded.items():
        found = evaluations(config)
        assert list(found) == [0, 2, 3]
        assert found[3] == pytest.approx(evaluations(whole[name])[3], rel=1e-4)
        assert found[3]["eval_calls_loss"] < found[0]["eval_calls_loss"] - 0.01
        assert jobs.summary(config)["resizes"] == 0

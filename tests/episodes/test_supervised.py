"""Supervised jobs: TRL's loss and gradient, the same bits, and a start for RL."""

import json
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
import tiny
from chat_templates import SOURCES, call, tool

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
def runs(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    files = {form: save(folder / f"{form}.jsonl", rows_of(form)) for form in FORMS}
    rng = random.Random(1)
    mixed = save(folder / "mixed.jsonl", [make(rng) for make in [*FORMS.values(), thinking] * 3])

    def make(name, *overrides):
        values = {
            "output": folder / name,
            "steps": 1,
            "model": {"name": model},
            "data": {"path": files.get(name, mixed)},
            "rollout": {"prompts_per_step": ROWS},
            "train": {"loss": "sft", "learning_rate": 1e-2, "micro_batch_tokens": 1024},
            "offload": {"subgroup_size": 4096},
        }
        return rankshift.load_config(values, overrides)

    held_out = "eval.sets=" + json.dumps({form: {"path": path} for form, path in files.items()})
    exact = ("reproducible=true", "steps=3", held_out, "eval.every=2", "train.updates_per_step=2")
    runs = {form: make(form, "train.max_grad_norm=null") for form in FORMS}
    runs["one"] = make("one", *exact)
    runs["lora"] = make("lora", "lora.rank=4", "steps=2", held_out)
    runs["stopped"] = make("resumed", *exact, "steps=2")
    prompts = tiny.save_prompts(folder / "prompts.jsonl")
    as_rl = ("train.loss=dapo", f"rewards={tiny.REWARDS}:checksum", "rollout.max_new_tokens=4")
    start = f"checkpoint.start_from={runs['one'].output}"
    runs["rl"] = make("rl", *as_rl, start, "steps=4", f"data.path={prompts}")
    jobs.run_together(1, runs.values())
    on_three = {
        "three": make("three", *exact),
        "resumed": make("resumed", *exact, "train.shards=3"),
        "sharded lora": make("sharded lora", "lora.rank=4", "steps=2", held_out, "train.shards=3"),
    }
    jobs.run_together(3, on_three.values())
    return runs | on_three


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
def test_the_loss_the_gradient_and_the_held_out_loss_are_trls(runs, model, form, tmp_path):
    loss, gradient = by_trl(model, form, tmp_path)
    assert jobs.metrics(runs[form])[0]["loss"] == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(jobs.applied_gradient(runs[form], 0), gradient, atol=1e-6, rtol=1e-4)
    for name in ("one", "sharded lora"):
        assert evaluations(runs[name])[0][f"eval_{form}_loss"] == pytest.approx(loss, rel=1e-5)
    trained, _ = by_trl(Path(runs["one"].output, "model"), form, tmp_path)
    assert evaluations(runs["one"])[3][f"eval_{form}_loss"] == pytest.approx(trained, rel=1e-5)
    assert trained < loss - 0.1


@pytest.mark.parametrize("name", ["three", "resumed"])
def test_three_workers_and_a_resume_in_shards_give_the_bits_of_one(runs, name):
    assert jobs.learned(runs[name]) == jobs.learned(runs["one"])
    assert evaluations(runs[name]) == evaluations(runs["one"])
    assert list(evaluations(runs[name])) == [0, 2, 3]
    assert jobs.metrics(runs[name])[-1]["trainers"] == 3
    assert jobs.summary(runs[name])["resizes"] == 0


def test_an_adapter_learns_alike_in_shards(runs):
    whole = evaluations(runs["lora"])
    assert evaluations(runs["sharded lora"])[2] == pytest.approx(whole[2], rel=1e-4)
    assert whole[2]["eval_calls_loss"] < whole[0]["eval_calls_loss"] - 0.01


def test_rows_share_a_pass(runs):
    spans = jobs.read(runs["chat"], "trace.json")["traceEvents"]
    assert sum(span.get("args", {}).get("passes", 0) for span in spans) == 1


def test_rl_samples_from_the_supervised_weights_and_starts_adamw_anew(runs):
    config = runs["rl"]
    trained = AutoModelForCausalLM.from_pretrained(Path(runs["one"].output, "model"))
    sample = jobs.samples(config)[0]
    ids = torch.tensor(sample["prompt_ids"] + sample["completion_ids"])
    logprobs = trained(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
    expected = logprobs[-len(sample["logprobs"]) :, 0].tolist()
    assert sample["logprobs"] == pytest.approx(expected, abs=1e-4)
    # After one update from nothing, the moments are 0.1 of the gradient and 0.001 of its square.
    squares = {name: 0.1 * each**2 for name, each in jobs.saved(config, 4, "exp_avg").items()}
    torch.testing.assert_close(jobs.saved(config, 4, "exp_avg_sq"), squares, atol=1e-12, rtol=1e-4)
    assert [line["step"] for line in jobs.metrics(config) if "reward" in line] == [3]

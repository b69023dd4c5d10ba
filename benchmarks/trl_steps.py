"""Runs a rankshift config's steps in TRL: `trl_steps.py CONFIG PROCESSES MICRO_BATCH RESULT`."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    """From the first rollout to the last update, as rankshift's `wall_seconds` is."""

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = time.perf_counter() - self.start


def join_the_others(rank: int, processes: int, result_path: str) -> None:
    if processes > 1:
        # The ranks meet through a file, where torchrun would listen on every interface.
        torch.distributed.init_process_group(
            "gloo", f"file://{result_path}.store", rank=rank, world_size=processes
        )
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes))


def train(rank: int, config_path: str, processes: int, micro_batch: int, result_path: str) -> None:
    join_the_others(rank, processes, result_path)
    config = json.loads(Path(config_path).read_text())
    rollout = config["rollout"]
    samples = rollout["prompts_per_step"] * rollout["samples_per_prompt"]
    source, _, name = config["rewards"][0].rpartition(":")
    function = runpy.run_path(source)[name]

    def reward(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
        return function([messages[0]["content"] for messages in completions], **columns)

    rows = [json.loads(line) for line in Path(config["data"]["path"]).read_text().splitlines()]
    chats = [row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    settings = GRPOConfig(
        output_dir=str(Path(result_path).parent),
        max_steps=config["steps"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=samples // micro_batch // processes,
        num_generations=rollout["samples_per_prompt"],
        max_completion_length=rollout["max_new_tokens"],
        learning_rate=config["train"]["learning_rate"],
        lr_scheduler_type="constant",
        loss_type="dapo",
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        # TRL's defaults for these suit a GPU, and cost time on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        ddp_backend="gloo" if processes > 1 else None,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    stopwatch = Stopwatch()
    trainer = GRPOTrainer(
        config["model"]["name"], reward, settings, Dataset.from_list(chats), callbacks=[stopwatch]
    )
    trainer.train()
    if trainer.is_world_process_zero():
        metrics = [line for line in trainer.state.log_history if "reward" in line]
        result = {"wall_seconds": stopwatch.seconds, "metrics": metrics}
        Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    arguments = (sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    if arguments[1] == 1:
        train(0, *arguments)
    else:
        torch.multiprocessing.spawn(train, arguments, nprocs=arguments[1])

"""Runs a supervised config in TRL: `trl_supervised.py CONFIG PROCESSES MAX_LENGTH RESULT`."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from trl_steps import Stopwatch, join_the_others


class CountingTrainer(SFTTrainer):
    """TRL's own count of tokens misses some packs, where the processes do not divide them."""

    tokens = 0

    def training_step(self, model: Any, inputs: Any, *others: Any) -> torch.Tensor:
        self.tokens += inputs["input_ids"].numel()
        return super().training_step(model, inputs, *others)


def train(rank: int, config_path: str, processes: int, length: int, result_path: str) -> None:
    join_the_others(rank, processes, result_path)
    config = json.loads(Path(config_path).read_text())
    rows = [json.loads(line) for line in Path(config["data"]["path"]).read_text().splitlines()]

    def make_trainer(accumulation: int, stopwatch: Stopwatch) -> CountingTrainer:
        settings = SFTConfig(
            output_dir=str(Path(result_path).parent),
            num_train_epochs=1,
            packing=True,
            max_length=length,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=accumulation,
            learning_rate=config["train"]["learning_rate"],
            lr_scheduler_type="constant",
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            # TRL's defaults for these suit a GPU, and cost time on a CPU.
            bf16=False,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            ddp_backend="gloo" if processes > 1 else None,
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        data = Dataset.from_list(rows)
        name = config["model"]["name"]
        return CountingTrainer(name, args=settings, train_dataset=data, callbacks=[stopwatch])

    # It makes no more updates than the config has, and only its packing tells how to get that.
    stopwatch = Stopwatch()
    packs = len(make_trainer(1, stopwatch).train_dataset)
    trainer = make_trainer(math.ceil(packs / processes / config["steps"]), stopwatch)
    trainer.train()
    tokens = trainer.accelerator.gather(torch.tensor([trainer.tokens])).sum().item()
    if trainer.is_world_process_zero():
        steps = trainer.state.global_step
        result = {"wall_seconds": stopwatch.seconds, "tokens": tokens, "steps": steps}
        Path(result_path).write_text(json.dumps(result))


if __name__ == "__main__":
    arguments = (sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    if arguments[1] == 1:
        train(0, *arguments)
    else:
        torch.multiprocessing.spawn(train, arguments, nprocs=arguments[1])

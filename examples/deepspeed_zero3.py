"""An ordinary ZeRO-3 offload script, and the one call that gives it the interleaved update.

    deepspeed examples/deepspeed_zero3.py

It trains a small Llama with random weights to count, so it needs no download.
"""

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rankshift.offload import interleave_deepspeed

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "bf16": {"enabled": torch.cuda.is_available()},
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu", "pin_memory": torch.cuda.is_available()},
            "reduce_bucket_size": 2**20,
        },
        # DeepSpeed's own CPU Adam works too, but takes minutes to compile and would never run.
        "zero_force_ds_cpu_optimizer": False,
    },
)

interleave_deepspeed(engine)

torch.manual_seed(engine.global_rank)
for step in range(20):
    ids = ((torch.randint(100, (8, 1)) + torch.arange(16)) % 100).to(engine.device)
    loss = engine(input_ids=ids, labels=ids).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step}  loss {loss.item():.3f}")

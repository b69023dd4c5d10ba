# 1.5B parameters on one node of four 40 GB GPUs. A trainer holds the whole model.
#
#     rankshift submit examples/qwen_1.5b.yaml --dry-run data.path=/path/to/gsm8k/train.jsonl
output: runs/qwen-1.5b
steps: 200
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
data: {path: train.jsonl, prompt_column: question, chat: true}
rewards: [gsm8k]
rollout:
  engine: vllm
  engine_args: {max_model_len: 2048}
  prompts_per_step: 64
  max_new_tokens: 512
slurm: {nodes: 1, gpus_per_node: 4, gpu_memory_gib: 40, mem: 240G, cpus_per_task: 8, time: "04:00:00"}

# 32B parameters on eight nodes of four 80 GB GPUs. Two GPUs decode together.
# A checkpoint has 393 GB, so the time-limit warning comes early.
#
#     rankshift submit examples/qwen_32b.yaml --dry-run data.path=/path/to/gsm8k/train.jsonl
output: runs/qwen-32b
steps: 200
model: {name: Qwen/Qwen2.5-32B-Instruct}
data: {path: train.jsonl, prompt_column: question, chat: true}
rewards: [gsm8k]
rollout:
  engine: vllm
  tensor_parallel: 2
  engine_args: {max_model_len: 4096}
  prompts_per_step: 256
  max_new_tokens: 1024
  order: first_done
  lag: 3
train: {micro_batch_tokens: 8192}
checkpoint: {every: 20}
slurm:
  nodes: 8
  gpus_per_node: 4
  gpu_memory_gib: 79
  mem: 480G
  cpus_per_task: 16
  time: "12:00:00"
  warning_seconds: 900

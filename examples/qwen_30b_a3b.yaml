# Qwen3-30B-A3B, a mixture of experts, with answers of 32,000 tokens, on 8 nodes of four 80 GB GPUs.
# It trains in cells of one node. It has not run at this size.
#
#     rankshift submit examples/qwen_30b_a3b.yaml --dry-run data.path=/path/to/gsm8k/train.jsonl
output: runs/qwen-30b-a3b
steps: 200
model: {name: Qwen/Qwen3-30B-A3B}
data: {path: train.jsonl, prompt_column: question, chat: true, max_prompt_tokens: 768}
rewards: [gsm8k]
rollout:
  engine: vllm
  tensor_parallel: 2
  engine_args: {max_model_len: 32768}
  prompts_per_step: 128
  max_new_tokens: 32000
  order: first_done
  lag: 3
train: {micro_batch_tokens: 32768}
slurm:
  nodes: 8
  min_nodes: 7
  gpus_per_node: 4
  gpu_memory_gib: 79
  mem: 470G
  cpus_per_task: 16
  time: "24:00:00"
  warning_seconds: 900

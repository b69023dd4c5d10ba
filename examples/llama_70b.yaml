# A dense 70B model with answers of 32,000 tokens, on 16 nodes of four 80 GB GPUs. The model is gated.
# It trains in cells of 16 GPUs, with the layers' inputs in host memory. It has not run at this size.
#
#     rankshift submit examples/llama_70b.yaml --dry-run data.path=/path/to/gsm8k/train.jsonl
output: runs/llama-70b
steps: 200
model: {name: meta-llama/Llama-3.3-70B-Instruct}
data: {path: train.jsonl, prompt_column: question, chat: true, max_prompt_tokens: 768}
rewards: [gsm8k]
rollout:
  engine: vllm
  tensor_parallel: 4
  engine_args: {max_model_len: 32768}
  prompts_per_step: 128
  max_new_tokens: 32000
  order: first_done
  lag: 3
train: {micro_batch_tokens: 32768}
slurm:
  nodes: 16
  min_nodes: 15
  gpus_per_node: 4
  gpu_memory_gib: 79
  mem: 470G
  cpus_per_task: 16
  time: "24:00:00"
  warning_seconds: 1200

# 7B parameters on two nodes of four 40 GB GPUs. The memory plan shards the model over two of them.
#
#     rankshift submit examples/qwen_7b.yaml --dry-run data.path=/path/to/gsm8k/train.jsonl
output: runs/qwen-7b
steps: 200
model: {name: Qwen/Qwen2.5-7B-Instruct}
data: {path: train.jsonl, prompt_column: question, chat: true}
rewards: [gsm8k]
rollout:
  engine: vllm
  engine_args: {max_model_len: 4096}
  prompts_per_step: 128
  max_new_tokens: 1024
  order: first_done
  lag: 3
train: {micro_batch_tokens: 8192}
slurm: {nodes: 2, gpus_per_node: 4, gpu_memory_gib: 40, mem: 240G, cpus_per_task: 8, time: "12:00:00"}

# GSPO: one ratio for a whole sample, clipped at 0.0003 and 0.0004, with four updates a step.
# Source: Group Sequence Policy Optimization (arXiv 2507.18071), section 5.1.
# Not matched: its cold-started Qwen3-30B-A3B, its prompts, its batch size and its rate are not
# published. Those below are DAPO's, on the model that the paper's was tuned from.
output: runs/gspo
steps: 500
model: {name: Qwen/Qwen3-30B-A3B-Base}
data: {path: dapo-math-17k.parquet, max_prompt_tokens: 2048, drop_unfit: true}
rollout:
  engine: vllm
  tensor_parallel: 4
  engine_args: {max_model_len: 10240}
  prompts_per_step: 512
  samples_per_prompt: 16
  max_new_tokens: 8192
  lag: 0
train:
  loss: gspo
  updates_per_step: 4
  learning_rate: 1e-6
# Most of the memory is for the start, when each rank joins its own copy of the experts.
slurm: {nodes: 8, gpus_per_node: 8, gpu_memory_gib: 79, mem: 720G, cpus_per_task: 8, time: "12:00:00", warning_seconds: 900}

# DAPO: a higher upper clip, dynamic sampling, a loss over tokens, and a penalty for long answers.
# Source: arXiv 2503.14476, section 4.1, and verl's recipe/dapo. Its prepare_dapo_data.sh gets the files.
# Not matched: a flat group's place is drawn again, where verl samples whole further batches. A prompt
# over the limit is dropped, not cut. Answers are compared by math-verify, not as normalised text.
output: runs/dapo
# The file holds each prompt 100 times, so one pass over it would be 3,500 steps.
steps: 320
model: {name: Qwen/Qwen2.5-32B}
data: {path: dapo-math-17k.parquet, max_prompt_tokens: 2048, drop_unfit: true}
rewards:
  - by_data_source
  - {function: overlong, args: {buffer: 4096}}
rollout:
  engine: vllm
  tensor_parallel: 4
  engine_args: {max_model_len: 22528}
  prompts_per_step: 512
  samples_per_prompt: 16
  max_new_tokens: 20480
  lag: 0
  drop_flat_groups: true
  flat_reward: by_data_source
train:
  loss: dapo
  clip_high: 0.28
  dual_clip: 10
  updates_per_step: 16
  learning_rate: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
eval:
  every: 5
  pass_reward: by_data_source
  sets:
    # The file holds each problem 32 times.
    aime24: {path: aime-2024.parquet, top_p: 0.7}
checkpoint: {every: 5}
slurm: {nodes: 16, gpus_per_node: 8, gpu_memory_gib: 79, mem: 320G, cpus_per_task: 8, time: "12:00:00", warning_seconds: 900}

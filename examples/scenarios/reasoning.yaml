# For: rankshift simulate examples/scenarios/reasoning.yaml
# A thinking model's answers. The lengths are fitted to those of Qwen3-8B on GPQA.
# The costs are about those of an 8B model on an H100.
steps: 100
workers: 64
cache_tokens: 375000
rollout: {prompts_per_step: 128, samples_per_prompt: 8, max_new_tokens: 32768, order: first_done, lag: 3}
costs:
  prompt_token: 4e-5
  decode_step: 7.4e-3
  decode_row: 5e-5
  decode_context_token: 4.8e-8
  train_prompt_token: 2.5e-4
  train_completion_token: 2.5e-4
  update: 2
  switch: 3
phases:
  - {prompt_tokens: 200, completion_tokens: 7500, spread: 0.32, sample_spread: 0.3}

# For: rankshift simulate examples/scenarios/long_tail.yaml rollout.order=fixed
# Answers that grow fourfold, with a long tail. The costs are about those of an 8B model on an H100.
steps: 40
workers: 8
cache_tokens: 375000
rollout: {prompts_per_step: 64, samples_per_prompt: 8, max_new_tokens: 16384, order: first_done, lag: 3}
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
  - {prompt_tokens: 200, completion_tokens: 1500, spread: 0.4, sample_spread: 0.6}
  - {prompt_tokens: 200, completion_tokens: 6000, spread: 0.4, sample_spread: 0.6}

# For: rankshift simulate examples/scenarios/maths.yaml
# Short answers with a very long tail. The lengths are fitted to a public trace of DAPO.
# The costs are about those of an 8B model on an H100.
steps: 100
workers: 32
cache_tokens: 375000
rollout: {prompts_per_step: 256, samples_per_prompt: 16, max_new_tokens: 10240, order: first_done, lag: 3}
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
  - {prompt_tokens: 200, completion_tokens: 465, spread: 0.23, sample_spread: 0.89}

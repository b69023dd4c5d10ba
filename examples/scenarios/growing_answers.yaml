# For: rankshift simulate examples/scenarios/growing_answers.yaml --workers 8 --workers 32
# The costs are made up, in the range of a 7B model on one GPU. Replace them with your own.
steps: 20
rollout: {prompts_per_step: 128, samples_per_prompt: 8, max_new_tokens: 4096, lag: 1}
costs:
  prompt_token: 4e-5
  decode_step: 0.012
  decode_row: 1e-4
  train_prompt_token: 1.5e-4
  train_completion_token: 1.5e-4
  update: 4
  switch: 3
  jitter: 0.15
phases:
  - {prompt_tokens: 200, completion_tokens: 400, spread: 0.4, informative: 0.9}
  - {prompt_tokens: 200, completion_tokens: 1500, spread: 0.4, informative: 0.3}

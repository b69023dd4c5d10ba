# For: rankshift simulate examples/scenarios/reasoning_32b.yaml
# The answers of reasoning.yaml, from a 32B model that eight H100s shard. The costs are arithmetic.
steps: 40
workers: 64
shards: 8
micro_batch_tokens: 16384
cache_tokens: 290000
rollout: {engine: vllm, tensor_parallel: 2, prompts_per_step: 128, samples_per_prompt: 8, max_new_tokens: 32768, order: first_done, lag: 3}
costs:
  prompt_token: 8.0e-5
  decode_step: 1.48e-2
  decode_row: 1.0e-4
  decode_context_token: 4.3e-8
  train_prompt_token: 8.0e-4
  train_completion_token: 8.0e-4
  update: 5.0
  switch: 5.0
phases:
  - {prompt_tokens: 200, completion_tokens: 7500, spread: 0.32, sample_spread: 0.3}

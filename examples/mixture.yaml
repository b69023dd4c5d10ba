# pythia-14m learns two tasks at once: to go on with a pattern, and the game of simon.yaml, whose share grows.
#
#     rankshift run examples/mixture.yaml
output: runs/mixture
steps: 12
model:
  name: EleutherAI/pythia-14m
  # It has no chat template of its own.
  chat_template: examples/simon/plain.jinja
data:
  sets:
    patterns:
      path: examples/mixture/patterns.csv
      prompt_column: words
      rewards: [exact_match]
    simon:
      weight: {0: 0.5, 8: 2}
      path: examples/simon/games.csv
      tools: &game {environment: examples/simon/simon.py:Simon, max_turn_tokens: 1}
rollout:
  prompts_per_step: 6
  samples_per_prompt: 8
  max_new_tokens: 64
train:
  learning_rate: 2e-5
eval:
  samples_per_prompt: 4
  sets:
    patterns: {path: examples/mixture/patterns-test.csv, prompt_column: words, rewards: [exact_match]}
    simon: {path: examples/simon/games.csv, tools: *game}
# Every turn is cut off on purpose.
tracking:
  warn: false

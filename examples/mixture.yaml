# pythia-14m learns two tasks at once: to count on, and the game of simon.yaml, whose share grows.
#
#     rankshift run examples/mixture.yaml
output: runs/mixture
steps: 24
model:
  name: EleutherAI/pythia-14m
  # It has no chat template of its own.
  chat_template: examples/simon/plain.jinja
data:
  sets:
    counting:
      path: examples/mixture/counting.csv
      prompt_column: numbers
      rewards: [exact_match]
    simon:
      weight: {0: 0.5, 12: 2}
      path: examples/simon/games.csv
      tools: &game {environment: examples/simon/simon.py:Simon, max_turn_tokens: 1}
rollout:
  prompts_per_step: 6
  samples_per_prompt: 12
  max_new_tokens: 64
train:
  learning_rate: 2e-5
eval:
  samples_per_prompt: 4
  sets:
    counting: {path: examples/mixture/counting-test.csv, prompt_column: numbers, rewards: [exact_match]}
    simon: {path: examples/simon/games.csv, tools: *game}
# Every turn is cut off on purpose.
tracking:
  warn: false

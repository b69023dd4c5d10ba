# pythia-14m learns a game of several rounds, in which the first mistake ends the episode:
#
#     rankshift run examples/simon.yaml
output: runs/simon
steps: 30
model:
  name: EleutherAI/pythia-14m
  # It has no chat template of its own.
  chat_template: examples/simon/plain.jinja
data:
  path: examples/simon/games.csv
tools:
  environment: examples/simon/simon.py:Simon
  max_turn_tokens: 1
rollout:
  prompts_per_step: 4
  samples_per_prompt: 16
  max_new_tokens: 64
train:
  learning_rate: 2e-5

# pythia-14m learns to go on as pythia-160m would, from the teacher's view of its own samples:
#
#     rankshift run examples/distil.yaml
output: runs/distil
steps: 60
model:
  name: EleutherAI/pythia-14m
data:
  path: examples/distil.csv
rollout:
  prompts_per_step: 4
  samples_per_prompt: 16
  max_new_tokens: 3
  temperature: 0.7
train:
  teacher: EleutherAI/pythia-160m
  learning_rate: 3e-5
  decay: linear
# Every sample is cut off on purpose.
tracking:
  warn: false

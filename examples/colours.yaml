# SmolVLM sees a coloured circle, and learns to name the colour in its first few words:
#
#     rankshift run examples/colours.yaml
output: runs/colours
steps: 6
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # An image is then 64 tokens, and not over a thousand.
  image_processor_kwargs: {do_image_splitting: false}
data:
  path: examples/colours/rows.csv
rewards: [examples/colours/colours.py:names_the_colour]
rollout:
  prompts_per_step: 2
  samples_per_prompt: 8
  max_new_tokens: 4
  lag: 0
train:
  learning_rate: 1e-5
# Every sample is cut off on purpose.
tracking:
  warn: false

# The second stage of run.sh, and its evaluation. Steps count on from the 4 supervised ones.
output: runs/pipeline/mixture
steps: 8
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_processor_kwargs: {do_image_splitting: false}
data:
  chat: true
  sets:
    colours:
      path: examples/colours/rows.csv
      rewards: [examples/colours/colours.py:names_the_colour]
    sums:
      weight: {4: 1, 7: 3}
      path: examples/recipes/pipeline/sums.csv
rewards: [exact_match]
rollout:
  prompts_per_step: 4
  samples_per_prompt: 4
  max_new_tokens: 5
  lag: 0
train:
  learning_rate: 5e-6
eval:
  temperature: 0
  sets:
    sums: {path: examples/recipes/pipeline/sums-test.csv}
    # The pictures that it has trained on. A real recipe holds some out.
    colours:
      path: examples/colours/rows.csv
      rewards: [examples/colours/colours.py:names_the_colour]

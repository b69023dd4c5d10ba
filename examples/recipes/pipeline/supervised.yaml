# The first stage of run.sh: the model is shown how to answer in one word.
output: runs/pipeline/supervised
steps: 4
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_processor_kwargs: {do_image_splitting: false}
data:
  chat: true
  sets:
    colours: {path: examples/colours/rows.csv, completion_column: colour}
    sums: {path: examples/recipes/pipeline/sums.csv, completion_column: answer, weight: 3}
rollout:
  prompts_per_step: 4
train:
  loss: sft
  learning_rate: 2e-5

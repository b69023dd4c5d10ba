# SmolLM2-135M-Instruct is shown how to use a calculator. RL from there starts at its full reward:
#
#     rankshift run examples/supervised.yaml
#     rankshift run examples/calculator.yaml checkpoint.start_from=runs/supervised steps=10
output: runs/supervised
epochs: 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: examples/calculator/chat_template.jinja
data:
  path: examples/supervised/train.jsonl
rollout:
  prompts_per_step: 4
train:
  loss: sft
  learning_rate: 1e-3
lora:
  rank: 8
eval:
  path: examples/supervised/test.jsonl

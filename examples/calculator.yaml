# SmolLM2-135M-Instruct learns to multiply with a calculator, through a LoRA adapter:
#
#     rankshift run examples/calculator.yaml
#
# A model that is trained for tools, such as Qwen 2.5 or 3, needs no chat_template.
output: runs/calculator
steps: 6
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: examples/calculator/chat_template.jinja
data:
  path: examples/calculator/train.csv
  prompt_template: What is {{ a }} * {{ b }}?
tools:
  functions: examples/calculator/calculator.py:calculator
  max_turns: 2
rewards:
  - exact_match
  # A little for any call, which the model seldom makes at first.
  - {function: examples/rewards.py:calls_a_tool, weight: 0.5}
rollout:
  prompts_per_step: 2
  samples_per_prompt: 8
  max_new_tokens: 56
  lag: 0
train:
  learning_rate: 5e-4
lora:
  rank: 8
eval:
  path: examples/calculator/test.csv
  samples_per_prompt: 2
  pass_reward: exact_match

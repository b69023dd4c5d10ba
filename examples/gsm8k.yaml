# SmolLM2-135M-Instruct on GSM8K, sized to finish in a few minutes on two CPU nodes:
#
#     rankshift submit examples/gsm8k.yaml --wait data.path=/path/to/train.jsonl
#
# The data is OpenAI's (Cobbe et al., 2021): train.jsonl in github.com/openai/grade-school-math.
# On GPUs, add for example:
#
#     slurm.gpus_per_node=4 steps=200 rollout.prompts_per_step=64 rollout.max_new_tokens=256
output: runs/gsm8k
steps: 4
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: ../shared/data/gsm8k/train.jsonl
  prompt_column: question
  chat: true
rewards:
  - gsm8k
  # A model this small solves almost nothing, so `gsm8k` alone would give it no gradient.
  - examples/rewards.py:shows_work
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 48
train:
  learning_rate: 1e-6
slurm:
  nodes: 2
  gpus_per_node: 0
  time: 02:00:00

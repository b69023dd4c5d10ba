# pythia-14m learns the game of simon.yaml, played by an agent that is written with Pydantic AI:
#
#     pip install 'pydantic-ai-slim[openai]'
#     rankshift run examples/agent.yaml
output: runs/agent
steps: 20
model:
  name: EleutherAI/pythia-14m
  # It has no chat template of its own.
  chat_template: examples/simon/plain.jinja
data:
  path: examples/simon/games.csv
agent:
  function: examples/agent/agent.py:simon
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 64
  lag: 0
train:
  learning_rate: 2e-5

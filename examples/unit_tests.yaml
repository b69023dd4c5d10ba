# pythia-14m learns to finish small functions so that their tests pass, in the sandbox:
#
#     rankshift run examples/unit_tests.yaml
#
# A model that follows instructions needs no template: it writes a block of code itself.
output: runs/unit_tests
steps: 15
model:
  name: EleutherAI/pythia-14m
data:
  path: examples/unit_tests.csv
  # The prompt opens a block of code, and the answer goes on with it.
  prompt_template: |-
    ```python
    def get_{{ wanted }}({{ wanted }}, {{ other }}):
        return
rewards: [unit_tests]
rollout:
  prompts_per_step: 4
  samples_per_prompt: 8
  max_new_tokens: 1
  lag: 0
train:
  learning_rate: 2e-5
tracking:
  # Every answer is cut off after its one token, as it is meant to be.
  warn: false

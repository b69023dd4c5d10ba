# open-r1's maths run, on a distilled 1.5B model.
# Source: github.com/huggingface/open-r1, recipes/DeepSeek-R1-Distill-Qwen-1.5B/grpo/config_demo.yaml,
# on 8 GPUs and with the defaults of its TRL 0.18: a loss over tokens, and a KL weight of 0.04.
# Not matched: TRL averages over each micro-batch's tokens, and this over the step's. The system prompt
# is worded anew. A prompt over the limit is dropped, not cut. Its own rewards.py runs too, with
# `messages: true`.
output: runs/open-r1
epochs: 1
seed: 42
model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  # As in the source, the model must write <think> itself, which its own template would do for it.
  chat_template: examples/recipes/open_r1.jinja
data:
  path: open-r1/OpenR1-Math-220k
  prompt_column: problem
  system_prompt: "Think first, and then answer, in this form: <think>\n...\n</think>\n<answer>\n...\n</answer>"
  chat: true
  max_prompt_tokens: 512
  drop_unfit: true
rewards:
  - {function: math, columns: {answer: solution}, args: {latex_only: true}}
  - {function: format, args: {pattern: '(?m)\A<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$'}}
  # Each tag exactly once.
  - {function: format, name: tag, weight: 0.25, args: {pattern: '\A(?!(.*<think>\n){2}).*<think>\n'}}
  - {function: format, name: tag, weight: 0.25, args: {pattern: '\A(?!(.*\n</think>\n){2}).*\n</think>\n'}}
  - {function: format, name: tag, weight: 0.25, args: {pattern: '\A(?!(.*\n<answer>\n){2}).*\n<answer>\n'}}
  - {function: format, name: tag, weight: 0.25, args: {pattern: '\A(?!(.*\n</answer>){2}).*\n</answer>'}}
rollout:
  engine: vllm
  engine_args: {max_model_len: 2560}
  prompts_per_step: 32
  samples_per_prompt: 16
  max_new_tokens: 2048
  temperature: 0.7
  lag: 0
train:
  loss: dapo
  kl_coef: 0.04
  kl_times_ratio: false
  learning_rate: 1e-6
  warmup_ratio: 0.1
  decay: cosine
  min_rate_ratio: 0.1
slurm: {nodes: 1, gpus_per_node: 8, gpu_memory_gib: 79, mem: 160G, cpus_per_task: 8, time: "12:00:00"}

# GRPO, with one update for each batch of samples and a KL term in the loss.
# Source: DeepSeekMath (arXiv 2402.03300), section 4.2.
# Not matched: its 144,000 questions and its reward model are not published, so this has GSM8K and a
# check of the final number. The paper's batch of 1,024 is read as samples. It names no temperature.
output: runs/grpo
epochs: 1
model: {name: deepseek-ai/deepseek-math-7b-instruct}
data: {path: openai/gsm8k, subset: main, prompt_column: question, chat: true}
rewards: [gsm8k]
rollout: {engine: vllm, prompts_per_step: 16, samples_per_prompt: 64, max_new_tokens: 1024, lag: 0}
train:
  loss: grpo
  kl_coef: 0.04
  kl_times_ratio: false
  learning_rate: 1e-6
eval:
  sets:
    gsm8k: {path: openai/gsm8k, temperature: 0}
slurm: {nodes: 1, gpus_per_node: 8, gpu_memory_gib: 79, mem: 200G, cpus_per_task: 8, time: "12:00:00"}

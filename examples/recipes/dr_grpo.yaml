# Dr. GRPO: no division by a sample's length, and none by its group's deviation.
# Source: Understanding R1-Zero-Like Training (arXiv 2503.20783), its table of hyperparameters.
# Not matched: answers are judged by math-verify alone. The paper trains on MATH's levels 3 to 5, so
# filter the file, which needs the columns problem and answer. It fixes no number of steps.
output: runs/dr-grpo
steps: 400
model: {name: Qwen/Qwen2.5-Math-1.5B}
data:
  path: math-levels-3-to-5.jsonl
  prompt_column: problem
  system_prompt: Please reason step by step, and put your final answer within \boxed{}.
  chat: true
rewards: [math]
rollout: {engine: vllm, prompts_per_step: 128, samples_per_prompt: 8, max_new_tokens: 3000, lag: 0}
train: {loss: dr_grpo, updates_per_step: 8, learning_rate: 1e-6, betas: [0.9, 0.95]}
eval:
  sets:
    math500: {path: HuggingFaceH4/MATH-500, temperature: 0}
slurm: {nodes: 1, gpus_per_node: 8, gpu_memory_gib: 79, mem: 160G, cpus_per_task: 8, time: "12:00:00"}

# Qwen3-8B thinks about maths problems, on two nodes of four 80 GB GPUs.
#
#     rankshift submit examples/qwen3_8b.yaml --dry-run
#
# Without thinking, add: model.chat_template_kwargs.enable_thinking=false rollout.max_new_tokens=2048
output: runs/qwen3-8b
steps: 200
model:
  name: Qwen/Qwen3-8B
  chat_template_kwargs: {enable_thinking: true}
data:
  path: open-r1/OpenR1-Math-220k
  prompt_template: '{{ problem }} Put the final result in \boxed{}.'
  chat: true
  max_prompt_tokens: 1024
  drop_unfit: true
# It reads only what follows the thinking.
rewards: [math]
rollout:
  engine: vllm
  engine_args: {max_model_len: 17408}
  prompts_per_step: 64
  # A sample that is cut off in its thinking has no answer, so leave room for the long ones.
  max_new_tokens: 16384
  order: first_done
  lag: 3
train: {micro_batch_tokens: 17408}
slurm: {nodes: 2, gpus_per_node: 4, gpu_memory_gib: 79, mem: 480G, cpus_per_task: 16, time: "12:00:00"}

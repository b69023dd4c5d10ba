# Jean Zay's H100 nodes, at IDRIS. Taken from documentation and users' scripts, and untested there.
# Write the account as PROJECT@h100. Compute nodes have no internet.
gpus_per_node: 4
gpu: h100
gpu_memory_gib: 79
gpu_request: gres
cpus_per_task: 24
constraint: h100
modules: [arch/h100]
sbatch_options: [--hint=nomultithread]

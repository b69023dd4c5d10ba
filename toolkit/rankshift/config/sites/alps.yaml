# Alps, at CSCS. Taken from documentation, and untested there.
# The nodes are Arm. NCCL needs the aws-ofi-nccl plugin, which is no module there: it comes with a
# uenv, or with the container engine's hook. Check with `rankshift doctor`.
gpus_per_node: 4
gpu_memory_gib: 95
gpu_request: none
cpus_per_task: 72
partition: normal

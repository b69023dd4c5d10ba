# Frontier, at OLCF. Taken from documentation, and untested there.
# Needs a ROCm build of torch, and mpi4py built with MPICC="cc -shared". Jobs under 92 nodes get 2
# hours.
gpus_per_node: 8
gpu_memory_gib: 64
gpu_request: none
cpus_per_task: 7
partition: batch
modules: [rccl-net-plugin]
srun_options: [--gpus-per-task=1, --gpu-bind=closest]

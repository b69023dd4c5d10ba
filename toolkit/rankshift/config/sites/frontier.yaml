# Frontier, at OLCF. Taken from its page "PyTorch on Frontier", and untested there.
# Needs a ROCm build of torch, and mpi4py built with MPICC="cc -shared". Jobs under 92 nodes get 2
# hours.
gpus_per_node: 8
gpu: mi250x
gpu_memory_gib: 64
gpu_request: none
cpus_per_task: 7
partition: batch
# The plugin must come after rocm. Choose rocm's version to suit your torch, as in rocm/7.1.1.
modules: [rocm, rccl-net-plugin]
# The plugin's module selects a protocol that needs this. Keep it in a list of your own.
sbatch_options: [--network=disable_rdzv_get]
srun_options: [--gpus-per-task=1, --gpu-bind=closest]

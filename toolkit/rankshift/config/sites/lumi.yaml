# LUMI-G, at CSC. Taken from documentation, and untested there.
# Needs a ROCm build of torch, and RCCL's plugin for the Slingshot network. That is not a module of
# the system: build aws-ofi-rccl or use a container that has it, and check with `rankshift doctor`.
gpus_per_node: 8
gpu: mi250x
gpu_memory_gib: 64
cpus_per_task: 7
partition: standard-g
env: {NCCL_SOCKET_IFNAME: hsn}

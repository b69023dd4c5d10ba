# Alps, at CSCS. Taken from its pages on NCCL and on containers, and untested there.
# The nodes are Arm. NCCL needs the aws-ofi-nccl plugin, which is no module there: it comes with a
# uenv, or with the container engine's hook. Check with `rankshift doctor`.
gpus_per_node: 4
gpu: gh200
gpu_memory_gib: 95
gpu_request: none
cpus_per_task: 72
partition: normal
env:
  # Without the plugin NCCL then fails, where it would fall back to sockets.
  NCCL_NET: AWS Libfabric
  NCCL_NET_GDR_LEVEL: PHB
  NCCL_CROSS_NIC: "1"
  NCCL_PROTO: ^LL128
  FI_CXI_DEFAULT_CQ_SIZE: "131072"
  FI_CXI_DEFAULT_TX_SIZE: "16384"
  FI_CXI_DISABLE_HOST_REGISTER: "1"
  FI_CXI_RX_MATCH_MODE: software
  FI_MR_CACHE_MONITOR: userfaultfd
  # GPU-aware MPI can deadlock beside NCCL.
  MPICH_GPU_SUPPORT_ENABLED: "0"
  # The same as srun's --network, which CSCS's images need.
  SLURM_NETWORK: disable_rdzv_get

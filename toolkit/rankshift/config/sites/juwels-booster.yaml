# JUWELS Booster, at JSC. Taken from documentation and users' scripts, and untested there.
# Compute nodes have no internet. With ParaStation MPI, srun gets --mpi=pspmix.
gpus_per_node: 4
gpu: a100-40
gpu_memory_gib: 40
gpu_request: gres
cpus_per_task: 12
partition: booster
# Nodes reach one another over InfiniBand, under host names that end in i.
env: {RANKSHIFT_HOST_SUFFIX: i}

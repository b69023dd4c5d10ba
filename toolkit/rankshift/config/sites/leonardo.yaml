# Leonardo, at CINECA. Taken from documentation and users' scripts, and untested there.
# Compute nodes have no internet.
gpus_per_node: 4
gpu: a100-64
gpu_memory_gib: 64
gpu_request: gres
cpus_per_task: 8
partition: boost_usr_prod

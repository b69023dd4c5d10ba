# Perlmutter, at NERSC. Taken from documentation, and untested there.
# Build mpi4py with MPICC="cc -shared", as users' scripts do: see env/site-venv.sh.
gpus_per_node: 4
gpu: a100-40
gpu_memory_gib: 40
cpus_per_task: 32
constraint: gpu
qos: regular
# It brings NCCL's plugin for the Slingshot network. Choose the version for your torch's CUDA.
modules: [nccl]
# This order puts each rank beside its GPU's CPU cores.
env: {CUDA_VISIBLE_DEVICES: "3,2,1,0"}

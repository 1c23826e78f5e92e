# DDP: a whole copy of the model on each GPU. The recipe decides the precision.
# accelerate launch --config_file accelerate_configs/multi_gpu.yaml --num_processes 4 recipes/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
rdzv_backend: static

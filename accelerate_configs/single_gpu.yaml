# One GPU; choose it with CUDA_VISIBLE_DEVICES. The recipe decides the precision.
# accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1

# One process on the CPU, even where there is a GPU.
# accelerate launch --config_file accelerate_configs/cpu.yaml recipes/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_machines: 1
num_processes: 1
mixed_precision: "no"

# ZeRO-2 shards the gradients and the optimizer. It needs the `deepspeed` extra.
# accelerate launch --config_file accelerate_configs/deepspeed_zero2.yaml --num_processes 4 recipes/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false  # each process answers questions with a whole copy first
num_machines: 1
num_processes: 2
rdzv_backend: static

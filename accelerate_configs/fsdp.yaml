# FSDP2 shards the weights, the gradients and the optimizer while training. It needs GPUs.
# accelerate launch --config_file accelerate_configs/fsdp.yaml --num_processes 4 recipes/run.py RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false  # the recipe's activation_checkpointing does this
  fsdp_cpu_ram_efficient_loading: false  # each process answers questions with a whole copy first
num_machines: 1
num_processes: 2
rdzv_backend: static

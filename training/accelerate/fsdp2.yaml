# Weights, gradients and optimizer state sharded over the GPUs, for backbones that do not fit on one.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # so that every checkpoint opens as a model
  fsdp_cpu_ram_efficient_loading: false
  fsdp_activation_checkpointing: false  # the recipe's own setting does this
  fsdp_offload_params: false

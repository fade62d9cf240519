# One GPU, or the CPU if there is none. In all these files, precision is left to the recipe.
# This launcher kills the run five seconds after a SIGTERM. Where that may come, use `colmlm train`, which has time to save.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"

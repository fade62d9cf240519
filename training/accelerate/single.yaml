# One GPU, or the CPU if there is none. In all these files, precision is left to the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"

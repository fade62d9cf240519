# A whole copy of the model on each GPU of one machine, which suits the paper's sizes. --num_processes sets how many.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"

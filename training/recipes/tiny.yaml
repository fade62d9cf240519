# A first run, with nothing to download: a byte-level model on generated biographies, in under two minutes on two cores.
dataset: invented:2000
held_out_documents: 20
output_dir: runs/tiny

architecture: tiny

packing: true
max_length: 1024
global_batch_size: 2
max_steps: 200
learning_rate: 3.0e-3
adam_beta2: 0.95
warmup_steps: 20
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 50, decay_type: linear}

use_all_cores: true
seed: 0
logging_steps: 20
eval_strategy: steps
eval_steps: 100
save_steps: 100
report_to: none

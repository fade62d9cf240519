# Continued pretraining of all weights. --model_name_or_path takes a Co-LMLM, or a plain LM, which is converted.
# These settings are a starting point and have not been tuned. The corpus:
#   colmlm annotate my-documents/ --out corpus.jsonl
dataset: corpus.jsonl
held_out_documents: 100
output_dir: runs/continued

model_name_or_path: HuggingFaceTB/SmolLM2-135M

packing: true
max_length: 2048
global_batch_size: 16
per_device_train_batch_size: 4

num_train_epochs: 1
warmup_steps: 0.03
lr_scheduler_type: linear
learning_rate: 1.0e-4
adam_beta2: 0.95
weight_decay: 0.01

bf16: true
activation_checkpointing: true
use_all_cores: true

seed: 0
logging_steps: 5
eval_strategy: steps
eval_steps: 200
save_steps: 200
save_total_limit: 2
report_to: none

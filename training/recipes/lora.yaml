# LoRA, with the control tokens' rows. --model_name_or_path takes a Co-LMLM, a plain LM, or an adapter to train further.
# These settings are a starting point and have not been tuned. The corpus:
#   colmlm annotate my-documents/ --out corpus.jsonl
dataset: corpus.jsonl
held_out_documents: 100
output_dir: runs/lora

model_name_or_path: HuggingFaceTB/SmolLM2-135M
lora_r: 16
lora_alpha: 32

packing: true
max_length: 1024
global_batch_size: 4
per_device_train_batch_size: 4

num_train_epochs: 1
warmup_steps: 0.03
lr_scheduler_type: linear
learning_rate: 1.0e-3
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

# The bundled span annotator: LoRA over ModernBERT-base.
# The seed corpus is not part of the repository; --dataset takes any annotated corpus in its place.
dataset: ../shared/data/seed/train.jsonl
held_out_documents: 150
output_dir: runs/starter-span-annotator

model_name_or_path: answerdotai/ModernBERT-base
model_revision: 8949b909ec900327062f0ebf497f51aef5e6f0c8
lora_r: 16
lora_alpha: 32
# The seed's documents are under 200 tokens, so a window is kept near that.
max_length: 256

per_device_train_batch_size: 6
per_device_eval_batch_size: 4
train_sampling_strategy: group_by_length
num_train_epochs: 2
learning_rate: 8.0e-4
adam_beta2: 0.95
warmup_steps: 0.05
lr_scheduler_type: linear

bf16: true
use_all_cores: true
seed: 0
logging_steps: 15
eval_strategy: epoch
save_steps: 50
save_total_limit: 2
dataloader_pin_memory: false
report_to: none

# The bundled question generator: LoRA over SmolLM2-135M-Instruct.
# The seed corpus is not part of the repository; --dataset takes any annotated corpus in its place.
dataset: ../shared/data/seed/train.jsonl
held_out_documents: 150
output_dir: runs/starter-question-generator

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
model_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
lora_r: 16
lora_alpha: 32
format: compact
# The seed's documents are under 250 tokens with their marks, so a window is kept near that.
document_length: 320
max_length: 1024

per_device_train_batch_size: 3
per_device_eval_batch_size: 3
train_sampling_strategy: group_by_length
num_train_epochs: 1
learning_rate: 1.0e-3
adam_beta2: 0.95
warmup_steps: 0.03
lr_scheduler_type: linear

bf16: true
activation_checkpointing: false
use_all_cores: true
seed: 0
logging_steps: 15
save_steps: 50
save_total_limit: 2
dataloader_pin_memory: false
report_to: none

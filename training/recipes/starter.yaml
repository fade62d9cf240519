# The bundled starter: LoRA over SmolLM2-135M, about an hour on two cores in fp32.
# The seed corpus is not part of the repository; --dataset takes any annotated corpus in its place.
dataset: ../shared/data/seed/train.jsonl
output_dir: runs/starter

model_name_or_path: HuggingFaceTB/SmolLM2-135M
model_revision: 93efa2f097d58c2a74874c7e644dbc9b0cee75a2
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, down_proj]

key_recipe: starter
held_out_documents: 150
calibration_abstention: 0.85
calibration_base_size: 10000

contrastive_weight: 1.0
late_key_weight: 0.5
paraphrase_probability: 0.25
# Spares most of the LM head's work, and weighs <FACT> up: a needless lookup costs less than a missed one.
token_loss_fraction: 0.35
max_length: 512

per_device_train_batch_size: 7
num_train_epochs: 1
learning_rate: 1.5e-3
adam_beta2: 0.95
warmup_steps: 6
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 110, decay_type: linear}

use_all_cores: true
seed: 0
logging_steps: 5
save_steps: 25
save_total_limit: 2
dataloader_pin_memory: false
report_to: none

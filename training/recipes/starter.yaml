# The bundled starter: its LoRA adapter over SmolLM2-135M, trained on. On two cores in bf16 it trains for an hour,
# and calibration takes up to 45 minutes more.
# training/make_starter_corpus.py writes the two corpora; the bundled adapter's last stage had --seed 4, and ran in bf16.
# --model_name_or_path HuggingFaceTB/SmolLM2-135M starts afresh.
dataset: runs/starter-corpus/train.jsonl
output_dir: runs/starter

model_name_or_path: starter
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, down_proj]

key_recipe: starter
calibration_dataset: runs/starter-corpus/held_out.jsonl
calibration_spans: starter
calibration_abstention: 0.85
calibration_base_size: 25000
calibration_unstated: 0.7

contrastive_weight: 1.0
contrastive_temperature: 0.05
late_key_weight: 0.2
backbone_weight: 4.0
# The corpus has its own documents for the next-token loss, and a value of its own only for blocks that go unused.
language_share: 0.0
paraphrase_probability: 1.0
# Spares half of the LM head's work, and weighs <FACT> up: a needless lookup costs less than a missed one.
token_loss_fraction: 0.5
max_length: 768
packing: true

per_device_train_batch_size: 2
num_train_epochs: 1
learning_rate: 6.0e-4
adam_beta2: 0.95
warmup_steps: 8
lr_scheduler_type: linear

use_all_cores: true
seed: 0
logging_steps: 5
save_steps: 25
save_total_limit: 2
dataloader_pin_memory: false
report_to: none

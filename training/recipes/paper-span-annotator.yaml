# The paper's span annotator (Table 7): all weights of ModernBERT-large. The batch of 32 is for one GPU.
# --dataset takes a corpus with spans, such as `colmlm annotate --seed-model` writes.
output_dir: runs/paper-span-annotator

model_name_or_path: answerdotai/ModernBERT-large
max_length: 4096

per_device_train_batch_size: 4
gradient_accumulation_steps: 8
num_train_epochs: 4
adam_beta1: 0.9
adam_beta2: 0.95
adam_epsilon: 1.0e-8
max_grad_norm: 1.0
weight_decay: 1.0e-3
learning_rate: 2.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 2.0e-5}
warmup_steps: 0.05

bf16: true
logging_steps: 20
save_steps: 500
save_total_limit: 2
report_to: none

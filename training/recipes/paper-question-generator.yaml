# The paper's question generator (Table 8): LoRA over Qwen2.5-1.5B-Instruct. The batch of 4 is for one GPU.
# --dataset takes a corpus with questions, such as `colmlm annotate --seed-model` writes.
output_dir: runs/paper-question-generator

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
lora_r: 64
lora_alpha: 64
lora_dropout: 0.05
format: paper
document_length: 4096
max_length: 8192

per_device_train_batch_size: 1
gradient_accumulation_steps: 4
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

# Rel-LMLM's annotator (the paper's appendix A.5): all of Qwen3-4B, for three epochs. The paper has 12,750 examples.
# It gives no other setting, so the rest are ours. --dataset takes texts with [dblookup(...)] calls, or rows with triples.
output_dir: runs/paper-triple-annotator

model_name_or_path: Qwen/Qwen3-4B
chunk_tokens: 512
max_length: 4096

per_device_train_batch_size: 2
gradient_accumulation_steps: 8
num_train_epochs: 3
learning_rate: 1.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.05

bf16: true
logging_steps: 20
save_steps: 500
save_total_limit: 2
report_to: none

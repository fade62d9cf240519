# The paper's Table 6: 135M from random weights on Wikipedia. --method standard trains its baseline. The corpus:
#   colmlm annotate allenai/dolmino-mix-1124 --subset wiki --out corpora/wikipedia/ \
#     --spans lil-lab/CoLMLM-Fact-Span-Annotator --questions lil-lab/CoLMLM-Question-Generator \
#     --out-format parquet --engine ray
dataset: corpora/wikipedia/
held_out_documents: 500
output_dir: runs/paper-135m-wikipedia

architecture: SmolLM2-135M

contrastive_weight: 0.25
contrastive_temperature: 0.07
gradient_caching: true
max_question_length: 128

# For --method asker, relational and cross-attention. The paper does not name the task.
text_encoder: jinaai/jina-embeddings-v5-text-nano
text_encoder_dimension: 512
text_encoder_task: text-matching

packing: true
max_length: 4096
global_batch_size: 128
per_device_train_batch_size: 16

max_steps: 100000  # 2,000 of warm-up, 88,000 stable, 10,000 of cooldown
warmup_steps: 2000
lr_scheduler_type: warmup_stable_decay
lr_scheduler_kwargs: {num_decay_steps: 10000, decay_type: linear, min_lr_ratio: 0}
learning_rate: 5.0e-4
adam_beta1: 0.9
adam_beta2: 0.95
adam_epsilon: 1.0e-8
weight_decay: 0.01
max_grad_norm: 1.0

bf16: true
activation_checkpointing: true
torch_compile: true
dataloader_num_workers: 1
use_all_cores: true

seed: 0
logging_steps: 20
eval_strategy: steps
eval_steps: 1000
save_steps: 1000
save_total_limit: 3
report_to: none

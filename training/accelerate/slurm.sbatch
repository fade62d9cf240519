#!/bin/bash
# From the repository's root:  sbatch training/accelerate/slurm.sbatch paper-360m-fineweb-edu [--SETTING VALUE ...]
# Submit it again with the same arguments until the run ends: each job goes on from the last checkpoint.
#SBATCH --job-name=colmlm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SIGTERM comes five minutes before the limit, and the launcher by default kills its processes 30 seconds after it.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Each node reads its own SLURM_NODEID, hence the inner shell.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file training/accelerate/multi-node.yaml \
  --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first" --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
  training/pretrain.py --resume_from_checkpoint last --config "$@"

#!/bin/bash
# sbatch --nodes=4 --gpus-per-node=8 train.sbatch train.py --lr 3e-4
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun stallwart run --max-restarts 3 --requeue --exclude-file "$SLURM_SUBMIT_DIR/bad-hosts" -- \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" "$@"

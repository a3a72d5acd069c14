#!/bin/bash
# Fine-tune, with one rank for each task. The arguments go to `tpcomm finetune`.
# Submit it with the Python environment active; options of sbatch override those below:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 finetune.sbatch \
#       --model DIR --data train.txt --out run
#
# Five minutes before the time limit the ranks get SIGUSR1, save a checkpoint and stop.
# The same command goes on from there, on any number of nodes: submit it again, or let Slurm
# requeue it after a preemption or a node's failure. To start afresh, choose another --out.
#
#SBATCH --job-name=tpcomm-finetune
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m tpcomm finetune --resume auto "$@"

#!/bin/bash
# One node of a Surefoot cluster, for as long as Slurm allows. See docs/cluster.md.
#
#   sbatch --array=1-4 --gpus=1 --cpus-per-task=8 --time=12:00:00 node.sbatch HEAD_ADDRESS
#
#SBATCH --job-name=surefoot-node
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
# Notice before the time limit, so that the node's workers leave at a step boundary.
#SBATCH --signal=B:TERM@120

exec surefoot node --join "${1:?Give the address of the head.}" \
  --cpus "$SLURM_CPUS_ON_NODE" --gpus "${SLURM_GPUS_ON_NODE:-0}" "${@:2}"

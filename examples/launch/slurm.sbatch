#!/bin/bash
# sbatch slurm.sbatch +recipe=NAME run_dir=SHARED_FOLDER_OR_BUCKET [OVERRIDES]
# Submit it from the folder of your code, with jaxlayout's environment active.
#SBATCH --job-name=jaxlayout
#SBATCH --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --exclusive --mem=0
#SBATCH --time=24:00:00 --signal=TERM@300
#SBATCH --requeue --open-mode=append

if [[ " $*" != *" run_dir="* ]]; then
  echo "Give run_dir=FOLDER, or each restart would begin a new run." >&2
  exit 2
fi

for _ in 1 2 3; do
  # The processes end each other. Slurm must not kill one that is still saving.
  srun --kill-on-bad-exit=0 jaxlayout train distributed.cluster=slurm "$@"
  status=$?
  case $status in
    0) exit 0 ;;
    143) exec scontrol requeue "$SLURM_JOB_ID" ;;  # Saved on SIGTERM: the time limit, or pre-emption.
  esac
done
exit $status

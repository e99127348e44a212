# snakemake --profile slurm
# Account, partition and other options of sbatch are set in the study's own `cluster:` section; see docs/cluster.md.
executor: slurm
jobs: 100
# Only a job that was interrupted is retried, with more memory and time.
retries: 2
keep-going: true
rerun-incomplete: true
latency-wait: 60
# sacct, the default, never sees a job end on a cluster without accounting.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 10

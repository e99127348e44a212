"""The training loop that all trainers share: data, optimizers, checkpoints, ranks and CUDA graphs."""

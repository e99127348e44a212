"""Exports a decoder from the finished checkpoint of a release that could still train one."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import derive_seed, hash_file
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.tables import Summary
from synthfaces.core.weights import read_metadata, read_weights
from synthfaces.methods import Job
from synthfaces.methods.generators.codes import factorize_covariance
from synthfaces.methods.generators.decoder import TrainedDecoder
from synthfaces.methods.generators.decoder.network import Decoder
from synthfaces.methods.generators.outputs import convert_to_grayscale
from synthfaces.training import checkpoints
from synthfaces.training.batches import TrainingData
from synthfaces.training.loop import summarize_training

# Number of images whose reconstruction errors the grain is fitted to.
GRAIN_IMAGE_COUNT = 4096
DECODER_PREFIX = "model/decoder."


def _find_finished_checkpoint(settings: TrainedDecoder, job: Job, data: TrainingData, directory: Path) -> Path:
    recognizer_path, preprocessing = job.get_iresnet_weights("conditioned_on")
    inputs = [hash_file(recognizer_path), preprocessing.cache_key, data.classes]
    key = checkpoints.CheckpointKey(settings, {"conditioned_on", "grain"}, inputs)
    total_steps = settings.epochs * data.get_steps_per_epoch(settings.batch_size)
    path, _ = key.open_checkpoints(directory, [job.seed, data.digest, 1, job.precision], total_steps).find_latest()
    if path is None or not read_metadata(path, checkpoints.KIND)["finished"]:
        raise StudyError(
            f"decoders can no longer be trained, and {directory} has no finished checkpoint for these settings and "
            "inputs. Set `method: deformer` to train a generator. To sample a stored decoder, replace the entry by "
            "`{weights: FILE, trained_on: DATASETS}`, where FILE is its weights or a *.model.safetensors file."
        )
    return path


def _fit_grain(decoder: Decoder, latents: Tensor, data: TrainingData, settings: TrainedDecoder) -> None:
    """Set the grain to the principal components of the errors in reconstructing `data` from `latents` (N, D)."""
    synthesis, device, error_batches = decoder.synthesis, latents.device, []
    for rows in torch.randperm(len(data))[:GRAIN_IMAGE_COUNT].split(settings.batch_size):
        identities = decoder.mapping.identities[torch.from_numpy(data.labels)[rows].to(device)]
        images = synthesis.synthesize_without_grain(torch.cat([identities, latents[rows.to(device)]], dim=1))
        error_batches.append((normalize_pixels(data.read_images(rows.numpy()).to(device)) - images).flatten(1))
    errors = torch.cat(error_batches)
    errors -= errors.mean(dim=0)
    _, singular_values, components = torch.svd_lowrank(errors, min(len(synthesis.grain), *errors.shape))
    synthesis.grain[: len(singular_values)] = (components * singular_values).T * settings.grain / np.sqrt(len(errors))


@torch.no_grad()
def export_decoder(settings: TrainedDecoder, job: Job) -> Summary:
    """Write the job's weights from its finished checkpoint, which lacks the latent prior and the grain.

    Returns:
        The summary of the original training.

    Raises:
        StudyError: If no finished checkpoint matches the settings, seed, images and recognizer.
    """
    seed, runtime, directories, output_path = job.get_training_arguments()
    data = TrainingData([job.faces("train_on")], settings.resolution, runtime.threads, cache=directories.decoded)
    checkpoint_path = _find_finished_checkpoint(settings, job, data, directories.checkpoints)
    tensors, metadata = read_weights(checkpoint_path, checkpoints.KIND)
    decoder = runtime.move_to_device(Decoder(settings.shape, data.classes))
    decoder.load_state_dict({key: tensors[DECODER_PREFIX + key] for key in decoder.state_dict()})

    # Shape (2, N, latent_size): a latent for each image and for its horizontal flip.
    latents = tensors["model/latents"].to(runtime.device)
    samples = latents.flatten(0, 1).double()
    decoder.mapping.latent_mean.copy_(samples.mean(dim=0))
    decoder.mapping.latent_axes.copy_(factorize_covariance(samples.T.cov()))
    runtime.set_seed(derive_seed(seed, "grain"))
    _fit_grain(decoder, latents[0], data, settings)
    (convert_to_grayscale(decoder) if data.is_grayscale else decoder).save(output_path)
    return summarize_training("decoder", metadata["curves"], runtime)

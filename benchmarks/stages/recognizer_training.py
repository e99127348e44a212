"""One step of a recognizer's training, starting from encoded crops."""

import io
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from fixtures import Fixtures
from synthfaces.core.runtime import Runtime
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import RecognizerTrainer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.margins import CosFace
from synthfaces.training.batches import TrainingData
from synthfaces.training.distributed import SINGLE_PROCESS
from timing import InputSizes, StageBenchmark, Workload, WorkloadFactory, compute_min_cosine, count_forward_flops

TARGET_RATIO = 2.5
INPUT_SIZES = InputSizes(4, 16, 64, 256)
GPU_STEPS_PER_ROUND = 10
MARGIN = 0.35


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare a step on a batch of `count` images with IDnet's loop, or on a GPU with arcface_torch's."""
    faceset, is_cuda = fixtures.create_faceset(count), fixtures.runtime.device.type == "cuda"
    steps = range(GPU_STEPS_PER_ROUND if is_cuda else 1)
    settings = TrainedRecognizer(train_on=["faces"], batch_size=count, **fixtures.get_recognizer_shape().model_dump())

    def prepare_library(runtime: Runtime) -> Workload:
        trainer = RecognizerTrainer(settings, fixtures.class_count, 1, 0, SINGLE_PROCESS, runtime)
        # Decoding is not timed, because a training does it once and not in each of its 40 epochs.
        data = TrainingData([faceset], settings.input_size, 1)
        return Workload(
            count * len(steps),
            lambda: [trainer.train_step(batch) for batch in data.iterate_batches(0, steps, count, runtime.device)],
        )

    def create_plain_model(device: torch.device) -> tuple[IResNet, CosFace, torch.optim.SGD]:
        backbone, head = IResNet(settings).to(device), CosFace(512, fixtures.class_count, 64).to(device)
        parameters = [*backbone.parameters(), *head.parameters()]
        return backbone, head, torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=5e-4)

    def prepare_plain(runtime: Runtime) -> Workload:
        backbone, head, optimizer = create_plain_model(runtime.device)
        augmentations = [transforms.RandomHorizontalFlip(), transforms.RandAugment(4, 16)]
        transform = transforms.Compose([*augmentations, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
        encoded_images, labels = list(faceset.iter_encoded()), torch.from_numpy(faceset.labels)

        def run_step() -> float:
            images = torch.stack([transform(Image.open(io.BytesIO(encoded))) for encoded in encoded_images])
            loss = head(backbone(images.to(runtime.device)), labels.to(runtime.device), MARGIN)
            loss.backward()
            nn.utils.clip_grad_norm_(backbone.parameters(), 5)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return Workload(count, run_step)

    def prepare_fp16(runtime: Runtime, layout: torch.memory_format = torch.contiguous_format) -> Workload:
        """Train like arcface_torch, in fp16 with loss scaling. Data loading is assumed to be free."""
        backbone, head, optimizer = create_plain_model(runtime.device)
        backbone.to(memory_format=layout)
        images = fixtures.create_batch(count).to(runtime.device).contiguous(memory_format=layout)
        labels, scaler = torch.from_numpy(faceset.labels).to(runtime.device), torch.GradScaler(growth_interval=100)

        def run_step() -> float:
            with torch.autocast("cuda", torch.float16):
                embeddings = backbone(images)
            scaler.scale(loss := head(embeddings, labels, MARGIN)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(backbone.parameters(), 5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return loss.item()

        return Workload(count * len(steps), lambda: [run_step() for _ in steps])

    def compute_gradient(runtime: Runtime) -> np.ndarray:
        """Return the gradient of all parameters on a fixed batch without dropout, with shape (1, P)."""
        deterministic_settings = settings.model_copy(update={"dropout": 0})
        trainer = RecognizerTrainer(deterministic_settings, fixtures.class_count, 1, 0, SINGLE_PROCESS, runtime)
        with runtime.autocast():
            embeddings = trainer.backbone(fixtures.create_batch(8).to(runtime.device))
        trainer.head(embeddings, torch.arange(8, device=runtime.device), MARGIN).backward()
        gradients = [parameter.grad.flatten() for parameter in trainer.parameters() if parameter.grad is not None]
        return torch.cat(gradients)[None].cpu().numpy()

    description, flops = f"batch of {count}", 3 * count_forward_flops(IResNet(settings))
    baselines: dict[str, WorkloadFactory] = {"plain IDnet loop": prepare_plain}
    if is_cuda:
        channels_last = partial(prepare_fp16, layout=torch.channels_last)
        baselines = {"plain loop in fp16": prepare_fp16, "the same in channels-last": channels_last}
    return StageBenchmark(description, prepare_library, baselines, compute_min_cosine, 0.95, compute_gradient, flops)

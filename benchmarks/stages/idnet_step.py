"""One step of IDnet's three-player training, with the amortized cost of the R1 and path length penalties."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fixtures import Fixtures
from plain_idnet import PlainIdnet
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.generators.stylegan.losses import ThirdPlayer
from synthfaces.methods.generators.stylegan.training import GanTrainingStep
from synthfaces.networks.stylegan import StyleGan2
from timing import InputSizes, StageBenchmark, Workload, compute_min_cosine, count_flops, read_clock

TARGET_RATIO = 2
# With a batch size of 16, the three GANs that speed.py alternates need over 17 GB on a CPU.
INPUT_SIZES = InputSizes(4, 4, 8, 32)
MARGIN = 0.2


def _time_penalties(gan: GanTrainingStep | PlainIdnet, settings: TrainedGenerator) -> Callable[[], float]:
    """Wrap both penalties in timers. Return a getter of the seconds to exclude, so that a step keeps 1 / interval."""
    excluded_seconds = {}

    def run_timed(penalty: Callable[..., Any], interval: int, *args: Any) -> Any:
        start_time, result = read_clock(), penalty(*args)
        excluded_seconds[penalty] = (read_clock() - start_time) * (1 - 1 / interval)
        return result

    penalties = (
        (gan._regularize_generator, settings.path_length_interval),
        (gan._regularize_discriminator, settings.r1_interval),
    )
    for penalty, interval in penalties:
        setattr(gan, penalty.__name__, partial(run_timed, penalty, interval))
    return lambda: sum(excluded_seconds.values())


def create_benchmark(fixtures: Fixtures, count: int) -> StageBenchmark:
    """Compare a step on a batch of `count` images with `PlainIdnet`."""
    shape, classes = fixtures.generator_shape, [str(label) for label in range(fixtures.class_count)]
    settings = TrainedGenerator(train_on="faces", batch_size=count, **shape.model_dump())
    cpu_images = torch.rand(count, 3, shape.resolution, shape.resolution) * 2 - 1
    cpu_labels = torch.arange(count) % fixtures.class_count
    # A GPU is timed over whole penalty cycles. A CPU would need minutes, so it runs one step with both penalties.
    cycle = range(math.lcm(settings.r1_interval, settings.path_length_interval))

    def create_gan(runtime: Runtime) -> GanTrainingStep:
        backbone = load_iresnet(fixtures.get_recognizer_weights())
        torch.manual_seed(0)
        return GanTrainingStep(StyleGan2(shape, classes), ThirdPlayer(backbone, len(classes), 64), settings, runtime)

    def prepare_library(runtime: Runtime) -> Workload:
        gan, images, labels = create_gan(runtime), cpu_images.to(runtime.device), cpu_labels.to(runtime.device)

        def run_step(step: int) -> object:
            return gan.run_step(step, images, labels, labels, MARGIN)

        if runtime.device.type == "cuda":
            # After this call and the warm-up round, each variant of the step has run twice, and is captured.
            run_step(0)
            return Workload(count * len(cycle), lambda: list(map(run_step, cycle)))
        return Workload(count, partial(run_step, 0), _time_penalties(gan, settings))

    def prepare_plain(runtime: Runtime) -> Workload:
        gan = PlainIdnet(StyleGan2(shape, classes), load_iresnet(fixtures.get_recognizer_weights()), runtime.device)
        images, labels = cpu_images.to(runtime.device), cpu_labels.to(runtime.device)

        def run_step(step: int) -> None:
            gan.run_step(images, labels, step % settings.r1_interval == 0, step % settings.path_length_interval == 0)

        if runtime.device.type == "cuda":
            return Workload(count * len(cycle), lambda: list(map(run_step, cycle)))
        return Workload(count, partial(run_step, 0), _time_penalties(gan, settings))

    def compute_gradient(runtime: Runtime) -> np.ndarray:
        """Return the gradient of the generator's convolutions through both other players, with shape (1, P)."""
        gan, labels = create_gan(runtime), cpu_labels[:2].to(runtime.device)
        assert gan.third_player is not None
        z, synthesis = torch.randn(2, shape.latent_size).to(runtime.device), gan.generator.synthesis
        with runtime.autocast():
            fakes = gan.generator(z, labels, synthesis.get_constant_noise())
            loss = gan.discriminator(fakes, labels).mean() + 0.1 * gan.third_player.embed_with_bns(fakes)[1].mean()
        gradients = torch.autograd.grad(loss, [block.conv1.weight for block in synthesis.blocks])
        return torch.cat([gradient.flatten() for gradient in gradients])[None].cpu().numpy()

    # This counts a step without penalties, so the limit that speed.py derives is slightly too high.
    eager_gan = create_gan(replace(fixtures.runtime.with_fp32(), graphs=False))
    images, labels = (tensor[:2].to(fixtures.runtime.device) for tensor in (cpu_images, cpu_labels))
    flops = count_flops(partial(eager_gan.run_step, 1, images, labels, labels, MARGIN)) / 2
    description, baselines = f"batch of {count}", {"plain IDnet step": prepare_plain}
    return StageBenchmark(description, prepare_library, baselines, compute_min_cosine, 0.99, compute_gradient, flops)

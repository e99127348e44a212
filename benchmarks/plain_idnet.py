"""IDnet's training step, implemented directly from the paper as a baseline."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plain_stylegan import run_discriminator, run_mapping, run_synthesis
from synthfaces.core.resampling import interpolate_images
from synthfaces.methods.generators.stylegan import AdaSettings, losses
from synthfaces.methods.generators.stylegan.discriminator import AdaptiveAugmentation, StyleGanDiscriminator
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.margins import CosFace
from synthfaces.networks.stylegan import StyleGan2


class PlainIdnet(nn.Module):
    """Updates the generator, the discriminator and the identity head in separate phases, each on new samples."""

    def __init__(self, generator: StyleGan2, backbone: IResNet, device: torch.device) -> None:
        super().__init__()
        shape, class_count = generator.shape, len(generator.classes)
        self.generator, self.generator_ema, self.backbone = generator, copy.deepcopy(generator), backbone.eval()
        self.discriminator = StyleGanDiscriminator(shape, class_count)
        self.augment = AdaptiveAugmentation(AdaSettings(), shape.resolution)
        self.head = CosFace(backbone.shape.embedding_size, class_count, 64)
        self.to(device).requires_grad_(False)
        self.optimizers: dict[nn.Module, torch.optim.Optimizer] = {
            network: torch.optim.Adam(network.parameters(), 0.002, (0.0, 0.99))
            for network in (self.generator, self.discriminator)
        }
        self.optimizers[self.head] = torch.optim.SGD(self.head.parameters(), 0.02, 0.9)
        self.path_length_mean = torch.zeros([], device=device)
        self.bns_losses: list[Tensor] = []
        for module in backbone.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.register_forward_pre_hook(self._record_bns_loss)

    def _record_bns_loss(self, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        assert isinstance(norm.running_mean, Tensor) and isinstance(norm.running_var, Tensor)
        mean, variance = inputs[0].mean(dim=(0, 2, 3)), inputs[0].var(dim=(0, 2, 3), correction=0)
        self.bns_losses.append(((mean - norm.running_mean).square() + (variance - norm.running_var).square()).mean())

    def _sample_styles(self, labels: Tensor) -> Tensor:
        """Sample two latents per image, and mix their styles at the middle layer."""
        size, style_count = (len(labels), self.generator.shape.latent_size), self.generator.synthesis.style_count
        coarse, fine = (
            run_mapping(self.generator.mapping, torch.randn(size, device=labels.device), labels) for _ in range(2)
        )
        return torch.stack([coarse] * (style_count // 2) + [fine] * (style_count // 2), dim=1)

    def _generate_images(self, labels: Tensor) -> Tensor:
        return run_synthesis(self.generator, self._sample_styles(labels))

    def _compute_logits(self, images: Tensor, labels: Tensor) -> Tensor:
        return run_discriminator(self.discriminator, self.augment(images), labels)

    def _compute_identity_loss(self, fake_images: Tensor, labels: Tensor) -> Tensor:
        self.bns_losses.clear()
        return self.head(self.backbone(interpolate_images(fake_images, self.backbone.shape.input_size)), labels, 0.2)

    def _step_optimizer(self, network: nn.Module) -> None:
        for parameter in network.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 1e5, -1e5)
        self.optimizers[network].step()
        network.requires_grad_(False).zero_grad()

    def run_step(self, real_images: Tensor, labels: Tensor, apply_r1: bool, apply_path_length: bool) -> None:
        """Run one step on `real_images` (N, 3, H, W) in [-1, 1] and int64 `labels` (N,), with the chosen penalties."""
        self.generator.requires_grad_()
        fake_images = self._generate_images(labels)
        adversarial_loss = losses.compute_generator_loss(self._compute_logits(fake_images, labels)).mean()
        identity_loss = self._compute_identity_loss(fake_images, labels)
        (adversarial_loss + 0.05 * identity_loss + 0.1 * torch.stack(self.bns_losses).mean()).backward()
        self._step_optimizer(self.generator)
        if apply_path_length:
            self._regularize_generator(labels[: len(labels) // 2])

        self.discriminator.requires_grad_()
        F.softplus(self._compute_logits(self._generate_images(labels), labels)).mean().backward()
        F.softplus(-self._compute_logits(real_images, labels)).mean().backward()
        self._step_optimizer(self.discriminator)
        if apply_r1:
            self._regularize_discriminator(real_images, labels)

        self.head.requires_grad_()
        self._compute_identity_loss(self._generate_images(labels), labels).backward()
        self._step_optimizer(self.head)
        for average, parameter in zip(self.generator_ema.parameters(), self.generator.parameters(), strict=True):
            average.copy_(parameter.lerp(average, 0.998))

    def _regularize_generator(self, labels: Tensor) -> None:
        self.generator.requires_grad_()
        styles = self._sample_styles(labels)
        images = run_synthesis(self.generator, styles)
        lengths = losses.compute_path_lengths(images, styles, torch.randn_like(images))
        (8 * losses.compute_path_length_penalty(lengths, self.path_length_mean).mean()).backward()
        self._step_optimizer(self.generator)

    def _regularize_discriminator(self, real_images: Tensor, labels: Tensor) -> None:
        self.discriminator.requires_grad_()
        losses.compute_r1_penalty(lambda images: self._compute_logits(images, labels), real_images).mean().backward()
        self._step_optimizer(self.discriminator)

"""The nested settings of StyleGAN training: warm start, ADA and the identity losses."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from synthfaces.core.settings import Proportion, Settings


class WarmStartSettings(Settings):
    """Reconstruction pretraining of the generator before adversarial training. It is not in the paper."""

    epochs: PositiveInt = 150
    """Passes over the data."""
    batch_size: PositiveInt = 16
    """Images per step."""
    learning_rate: PositiveFloat = 0.02
    """Adam's learning rate. It decays to zero over the second half."""
    latent_noise: NonNegativeFloat = 0.35
    """Standard deviation of the noise on each image's learned latent, which smooths the latent space."""


class AdaSettings(Settings):
    """Adaptive discriminator augmentation, with the `bgc` pipeline."""

    target: Proportion = 0.6
    """Target for the mean sign of the discriminator's logits on real images, which controls p."""
    max_p: Proportion = 0.8
    """Maximum of p, above which augmentations leak into the samples. 0 disables ADA."""
    ramp_kimg: PositiveFloat = 500
    """p needs at least this many thousand images to move by 1."""


class IdentityLossSettings(Settings):
    """The third player's losses. They apply only with `id3`."""

    weight: NonNegativeFloat = 0.05
    """Weight of the CosFace loss in the generator's loss."""
    bns_weight: NonNegativeFloat = 0.1
    """Weight of the batch-norm statistics loss. 0 gives the paper's ablation."""
    scale: PositiveFloat = 64.0
    """CosFace's s."""
    margin_start: Proportion = 0.0
    """CosFace's initial m."""
    margin_step: Proportion = 0.05
    """Increment of the margin."""
    margin_epochs: PositiveFloat = 7
    """Epochs between increments."""
    margin_max: Proportion = 0.35
    """Maximum of the margin."""
    learning_rate: PositiveFloat = 0.02
    """SGD's learning rate for the CosFace head."""
    momentum: Proportion = 0.9
    """SGD's momentum for the head."""

    def get_margin(self, epoch: float) -> float:
        """Return the CosFace margin at the fractional `epoch`."""
        increment_count = epoch // self.margin_epochs
        return min(self.margin_start + self.margin_step * increment_count, self.margin_max)

"""The estimated compute cost of a run that has not been timed. Only ratios between runs are used."""

import math
from typing import NamedTuple

from trainables.methods.ovanet_negatives import GAN_EPOCHS, OVANetNegatives
from trainables.models.gan import GAN_BATCH_SIZE
from trainables.run_spec import RunSpec

# The forward and backward pass of one 32 × 32 image. Every timm backbone counts as a ResNet-18 until it is timed.
ADAPTER_COST, SMALL_BACKBONE_COST, TIMM_BACKBONE_COST = 3, 8, 100
SMALL_GAN_COST, LARGE_GAN_COST = 55, 1800  # the generator and the discriminator, at 32 and at 64 pixels
MINED_FRACTION = 1 / 3  # of the target


class ComputeCost(NamedTuple):
    """The cost of a run, in millions of multiplications."""

    per_step: float
    gan: float  # the GAN is trained after half of the steps
    steps: int

    def sum_until(self, step: int) -> float:
        return self.per_step * step + (self.gan if 2 * step > self.steps + 1 else 0)


def estimate_compute_cost(spec: RunSpec, view_count: int, target_count: int) -> ComputeCost:
    settings, gan_cost = spec.settings, 0.0
    backbone_cost = SMALL_BACKBONE_COST if settings.backbone == "small" else TIMM_BACKBONE_COST
    image_cost = ADAPTER_COST if settings.freeze else backbone_cost * (settings.image_size / 32) ** 2
    if isinstance(settings, OVANetNegatives.Settings) and settings.negatives == "generation":
        gan_steps = settings.gan_steps or GAN_EPOCHS * math.ceil(MINED_FRACTION * target_count / GAN_BATCH_SIZE)
        network_cost = SMALL_GAN_COST if settings.image_size <= 32 else LARGE_GAN_COST
        gan_cost = gan_steps * GAN_BATCH_SIZE * (image_cost + network_cost)
    return ComputeCost(view_count * settings.batch_size * image_cost, gan_cost, settings.steps)

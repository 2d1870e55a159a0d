"""The built-in range of each setting, which applies when a study names the setting without a range."""

from collections.abc import Collection, Iterable, Mapping

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

# The settings that every method has.
COMMON_RANGES: dict[str, BaseDistribution] = {
    "augment": CategoricalDistribution(["weak", "strong"]),
    # From a tenth of the papers' 0.01 to the rates at which runs of a few hundred steps score best.
    "lr": FloatDistribution(0.001, 0.3, log=True),
    # From no color jitter to just below a brightness factor of 0, which would make images black.
    "augment_strength": FloatDistribution(0, 1.2),
    # At 0.5, polarity carries no information. A higher probability only swaps which polarity is rare.
    "invert": FloatDistribution(0, 0.5),
    # The batch sizes of Figure 5 in Cho (2021).
    "batch_size": CategoricalDistribution([18, 36, 72, 144]),
    "optimizer": CategoricalDistribution(["sgd", "adamw"]),
    # From no measurable effect to twenty times the papers' 5e-4.
    "weight_decay": FloatDistribution(1e-5, 0.01, log=True),
    # From a backbone that barely changes to one that trains as fast as the heads.
    "backbone_lr_factor": FloatDistribution(0.001, 1, log=True),
    "lr_schedule": CategoricalDistribution(["inverse", "cosine", "constant"]),
    # Up to `MAX_WARMUP_FRACTION` of the default number of steps. A run of another length scales it.
    "warmup_steps": IntDistribution(0, 2000),
}
MAX_WARMUP_FRACTION = 0.2

# These replace the common ranges, which are SGD's. They extend well beyond AdamW's defaults, 3e-4 and 0.05, both ways.
ADAMW_RANGES = {
    "lr": FloatDistribution(3e-5, 0.01, log=True),
    "weight_decay": FloatDistribution(0.001, 0.5, log=True),
}

# The common ranges of release 0.1.0 that have been widened since. A search that was started with them continues with
# them, and `sensitivity` always uses them, so that the runs of a stored study still match.
RELEASED_RANGES: dict[str, BaseDistribution] = {"lr": FloatDistribution(0.001, 0.1, log=True)}

# Keyed by the module of `trainables.methods` that declares the setting. A method inherits the ranges of its base
# classes, so two unrelated methods can use one setting name with different ranges.
METHOD_RANGES: dict[str, dict[str, BaseDistribution]] = {
    "entropy_rejection": {
        # Entropy lies between 0 and ln K. A fraction of 0 rejects every image, and a fraction of 1 rejects none.
        "rho_fraction": FloatDistribution(0.1, 0.9),
    },
    "prototypes": {
        # Logits are cosine similarities divided by τ. Below 0.02 the softmax saturates, and above 0.5 no prediction
        # can be confident.
        "tau": FloatDistribution(0.02, 0.5, log=True),
    },
    "source_only": {
        "target_statistics": CategoricalDistribution([False, True]),
    },
    "source_contrastive": {
        # From a tenth of the paper's 0.03, where the term is negligible, to the weight of the classification loss.
        "lambda1": FloatDistribution(0.003, 1, log=True),
    },
    "dance": {
        # From a tenth of the paper's 0.05 to the weight of the classification loss.
        "lambda2": FloatDistribution(0.005, 1, log=True),
        # From no margin to a margin that covers nearly the full entropy range of ten classes.
        "margin": FloatDistribution(0, 1),
        # From disabling the term to doubling it. `lambda2` covers larger changes.
        "nc_weight": FloatDistribution(0, 2),
        "es_weight": FloatDistribution(0, 2),
    },
    "ovanet_negatives": {
        # Below 0.5, OVANet itself predicts that the image is known. Above 0.99, almost no image is mined.
        "negative_threshold": FloatDistribution(0.5, 0.99),
        # From a fifth of the paper's 0.05 to the weight of the source losses.
        "negative_weight": FloatDistribution(0.01, 1, log=True),
        # The paper's three variants.
        "negatives": CategoricalDistribution(["original", "augmentation", "generation"]),
        # From a generator that matches only the colors to about 1,000 epochs of 1,000 negatives.
        "gan_steps": IntDistribution(100, 10_000, log=True),
        # From a tenth of the paper's 0.1 to the weight of the generator's adversarial loss.
        "gan_entropy_weight": FloatDistribution(0.01, 1, log=True),
        "gan_agreement_weight": FloatDistribution(0.01, 1, log=True),
    },
    "clip_classifier": {
        # From half of CLIP's 0.01 to twice Deng and Jia's 0.05. CLIP's cosines to the classes differ by only about 0.1.
        "tau": FloatDistribution(0.005, 0.1, log=True),
    },
    "uniot": {
        # The same reasons apply as for `prototypes`.
        "tau": FloatDistribution(0.02, 0.5, log=True),
        # From a tenth of the paper's 0.1 to the weight of the classification loss.
        "transport_weight": FloatDistribution(0.01, 1, log=True),
        # From about one cluster for each class of a small target to the authors' value for DomainNet.
        "cluster_count": IntDistribution(10, 1000, log=True),
        # From a quarter of the authors' smallest queue to their largest.
        "queue_size": IntDistribution(500, 5000, log=True),
        # From a class prior that follows the last few steps to one that stays uniform.
        "prior_momentum": FloatDistribution(0.5, 1),
    },
    "mlnet": {
        # From about a tenth of each of the paper's weights (0.1, 0.16 and 0.5) to several times that weight.
        "mixup_weight": FloatDistribution(0.01, 1, log=True),
        "consistency_weight": FloatDistribution(0.016, 1.6, log=True),
        "neighbor_weight": FloatDistribution(0.05, 2, log=True),
        # From neighbor sets that span a class to sets with little more than the nearest image.
        "neighbor_ratio": FloatDistribution(0.7, 0.98),
    },
    "lead": {
        # From a tenth of the authors' smallest value, 0.3, to twice their largest.
        "label_weight": FloatDistribution(0.03, 4, log=True),
        # From the authors' value for DomainNet to the learning rate of the source stage.
        "target_lr_factor": FloatDistribution(0.01, 1, log=True),
    },
}

# ρ is searched as a fraction of ln K, so that the result transfers to other class splits.
SEARCH_SUBSTITUTES = {"rho": "rho_fraction"}

# The settings that a search varies when the study file has no `search.space`.
DEFAULT_SPACE = (
    "lambda1",
    "lambda2",
    "tau",
    "rho_fraction",
    "margin",
    "batch_size",
    "negative_threshold",
    "negative_weight",
    "transport_weight",
    "cluster_count",
    "mixup_weight",
    "consistency_weight",
    "neighbor_weight",
    "label_weight",
    "target_lr_factor",
)


def get_built_in_range(
    method_modules: Iterable[str],
    name: str,
    max_batch_size: int,
    *,
    optimizers: Collection[object] = ("sgd",),
    steps: int | None = None,
) -> BaseDistribution | None:
    """Return the range of the setting `name`, or None if it has none or no batch size is at most `max_batch_size`.

    Args:
        method_modules: The keys of `METHOD_RANGES` that apply to the method, most derived first.
        optimizers: Those that the runs use. With both, a range covers the range of each.
    """
    tables = [*(METHOD_RANGES.get(module, {}) for module in method_modules), COMMON_RANGES]
    distribution = next((table[name] for table in tables if name in table), None)
    if name == "batch_size" and isinstance(distribution, CategoricalDistribution):
        sizes = [size for size in distribution.choices if isinstance(size, int) and size <= max_batch_size]
        return CategoricalDistribution(sizes) if sizes else None
    if name == "warmup_steps" and steps:
        return IntDistribution(0, max(1, round(MAX_WARMUP_FRACTION * steps)))
    if name in ADAMW_RANGES and "adamw" in optimizers and isinstance(distribution, FloatDistribution):
        ranges = [ADAMW_RANGES[name], distribution] if "sgd" in optimizers else [ADAMW_RANGES[name]]
        return FloatDistribution(min(item.low for item in ranges), max(item.high for item in ranges), log=True)
    return distribution


def restore_released_ranges(space: Mapping[str, BaseDistribution]) -> dict[str, BaseDistribution]:
    """Replace the built-in ranges in `space` with those of release 0.1.0. An equal, user-defined range is retained."""
    return dict(space) | {name: old for name, old in RELEASED_RANGES.items() if space.get(name) is COMMON_RANGES[name]}


def list_built_in_ranges() -> list[tuple[str, BaseDistribution]]:
    """Return the setting name and the distribution of every built-in range, for all methods."""
    return [pair for table in (COMMON_RANGES, *METHOD_RANGES.values()) for pair in table.items()]

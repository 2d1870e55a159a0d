"""The catalog of built-in domains, which a study file refers to by name, such as `mnist` or `office31/dslr`.

To add a data set, define its classes and splits in `published_splits.py`, and add its domains to `KNOWN_DOMAINS`. If it
has several domains, add it to `list_domain_pairs` too.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from trainables.data.class_names import format_truncated_list, normalize_name
from trainables.data.digits.demo import generate_fonts_domain, load_handwriting_domain
from trainables.data.digits.published import load_mnist, load_svhn, load_usps
from trainables.data.domain import Domain
from trainables.data.image_directory import find_directories_by_name, list_subdirectories, load_directory_domain
from trainables.data.lists.list_file import load_list_domain
from trainables.data.published_splits import DIGITS, DOMAINNET, OFFICE_31, OFFICE_HOME, VISDA, DatasetInfo
from trainables.errors import InputError

DOMAINNET_URL = "https://ai.bu.edu/M3SDA/"


@dataclass(frozen=True)
class KnownDomain:
    """A catalog entry: how to load a domain, and the data set that it belongs to."""

    load: Callable[[Path], Domain]  # its argument is the data directory
    published_image_count: int | None  # a local copy of another size causes a warning
    dataset: DatasetInfo
    defaults: Mapping[str, Any] = field(default_factory=dict)  # default settings for a task with this domain


def _define_digit_domain(
    load: Callable[[Path], Domain], published_image_count: int | None, image_size: int
) -> KnownDomain:
    # A flipped digit is not a valid digit, and a random crop of an SVHN image can center on the neighboring digit.
    return KnownDomain(load, published_image_count, DIGITS, {"image_size": image_size, "flip": False, "crop": False})


def _define_photo_domains(dataset: DatasetInfo, url: str, **published_image_counts: int) -> dict[str, KnownDomain]:
    """Return an entry `DATASET/NAME` for each keyword `NAME`. `url` is the data set's download page."""
    return {
        f"{dataset.name}/{name}": KnownDomain(partial(_load_photo_domain, dataset, name, url), image_count, dataset)
        for name, image_count in published_image_counts.items()
    }


def _load_photo_domain(dataset: DatasetInfo, name: str, url: str, data_directory: Path) -> Domain:
    """Load the directory called `name` in which most subdirectories are classes of `dataset`.

    The directory is searched for, because the archives of one data set unpack to many different paths.
    """
    class_keys = set(map(normalize_name, dataset.classes))

    def has_dataset_classes(directory: Path) -> bool:
        subdirectories = list_subdirectories(directory / "images" if (directory / "images").is_dir() else directory)
        return 2 * sum(normalize_name(path.name) in class_keys for path in subdirectories) > len(subdirectories)

    def find_matches(root: Path) -> set[Path]:
        return {path.resolve() for path in find_directories_by_name(name, root) if has_dataset_classes(path)}

    domain_name, default_directory = f"{dataset.name}/{name}", data_directory / dataset.name / name
    matches = find_matches(default_directory.parent) or find_matches(data_directory)
    if not matches:
        raise InputError(
            f"{domain_name} is not under {data_directory}. Download it from {url}, and unpack it as {default_directory}"
        )
    if len(matches) > 1:
        raise InputError(
            f"{domain_name} matches more than one directory: {format_truncated_list(sorted(matches))}. "
            "Specify the domain by the path of one of them"
        )
    return load_directory_domain(domain_name, matches.pop())


def _define_domainnet_domains(**published_image_counts: int | None) -> dict[str, KnownDomain]:
    return {
        f"{DOMAINNET.name}/{name}": KnownDomain(partial(_load_domainnet_domain, name), image_count, DOMAINNET)
        for name, image_count in published_image_counts.items()
    }


def _load_domainnet_domain(name: str, data_directory: Path) -> Domain:
    """Load the images of the domain's training list. Its directory also contains the test images, which are unused."""
    domain_name, file_name = f"{DOMAINNET.name}/{name}", f"{name}_train.txt"
    for pattern in (DOMAINNET.name, f"{DOMAINNET.name}/*", ".", "*", "*/*"):
        matches = {path.resolve(): path for path in sorted(data_directory.glob(f"{pattern}/{file_name}"))}
        if len(matches) > 1:
            raise InputError(
                f"{domain_name} matches more than one list: {format_truncated_list(matches.values())}. "
                f"Move the official one to {data_directory / DOMAINNET.name}"
            )
        if matches:
            return load_list_domain(domain_name, matches.popitem()[1].absolute(), data_directory)
    raise InputError(
        f"{domain_name} is not under {data_directory}. Download {name}.zip and {file_name} (the cleaned version) from "
        f"{DOMAINNET_URL}, and unpack the archive beside the list, in {data_directory / DOMAINNET.name}"
    )


KNOWN_DOMAINS = {
    "mnist": _define_digit_domain(load_mnist, 60_000, 32),
    "svhn": _define_digit_domain(load_svhn, 26_032, 32),
    "usps": _define_digit_domain(load_usps, 7_291, 32),
    "fonts": _define_digit_domain(generate_fonts_domain, None, 16),
    "handwriting": _define_digit_domain(load_handwriting_domain, 1_797, 16),
    **_define_photo_domains(
        OFFICE_31, "https://faculty.cc.gatech.edu/~judy/domainadapt/", amazon=2817, dslr=498, webcam=795
    ),
    **_define_photo_domains(
        OFFICE_HOME,
        "https://www.hemanthdv.org/officeHomeDataset.html",
        Art=2427,
        Clipart=4365,
        Product=4439,
        Real_World=4357,
    ),
    **_define_photo_domains(
        VISDA, "https://github.com/VisionLearningGroup/taskcv-2017-public", train=152_397, validation=55_388
    ),
    **_define_domainnet_domains(
        clipart=None, infograph=None, painting=50_416, quickdraw=None, real=120_906, sketch=48_212
    ),
}


def find_known_domain_name(name: str) -> str | None:
    """Return the key of `KNOWN_DOMAINS` that equals `name` up to case, spaces, `_` and `-`, or None."""
    return next((key for key in KNOWN_DOMAINS if normalize_name(key) == normalize_name(name)), None)


def list_domain_pairs() -> dict[str, list[tuple[str, str]]]:
    """Return the (source, target) pairs of each photo data set's published benchmark, by the name of the data set."""
    domain_names = {
        dataset.name: [name for name, entry in KNOWN_DOMAINS.items() if entry.dataset is dataset]
        for dataset in (OFFICE_31, OFFICE_HOME, VISDA)
    }
    domain_names[DOMAINNET.name] = [f"{DOMAINNET.name}/{name}" for name in ("painting", "real", "sketch")]
    return {dataset_name: list(permutations(names, 2)) for dataset_name, names in domain_names.items()}

"""Helpers that generate domains of unique images, and read back the class that each image was assigned."""

import itertools

from analysis.metrics import UNKNOWN
from tests.custom_data import CUSTOM_DATA_SETTINGS
from tests.studies import load_plan, write_study

_serial_numbers = itertools.count()


def write_unique_image(path):
    """Write a PPM image of two pixels, regardless of the extension. No two are identical."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"P6 2 1 255\n" + next(_serial_numbers).to_bytes(6, "big"))
    return path


def write_tree(root, directories, image_count=3):
    return [write_unique_image(root / name / f"{index}.png") for name in directories for index in range(image_count)]


def write_labeled_list(path, labels, image_count=3):
    """`labels` maps each directory, relative to the list, to the label of its images. Return the lines."""
    lines = [
        f"{file.relative_to(path.parent)} {label}"
        for directory, label in labels.items()
        for file in write_tree(path.parent, [directory], image_count)
    ]
    write_lines(path, lines)
    return lines


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_numbered_lists(directory, source, target):
    """Each domain is a string of `directory:label` items. Return the settings that name the lists."""
    for name, items in (("s", source), ("t", target)):
        pairs = (item.split(":") for item in items.split())
        write_labeled_list(directory / f"{name}.txt", {f"{name}/{key}": label for key, label in pairs})
    return {"source": "s.txt", "target": "t.txt"}


def build_plan(directory, data="data", **settings):
    return load_plan(write_study(directory, **CUSTOM_DATA_SETTINGS | {"batch_size": 2} | settings), directory / data)


def build_study_task(directory, **settings):
    return build_plan(directory, **settings).cells[0].base.task


def get_output(plan):
    """Return the text that `--dry-run` prints about the data."""
    tasks = plan.resolver.task_loader
    return "\n".join(
        [
            *(line for task in tasks.list_tasks() for line in (task.format_summary(), *task.format_class_details())),
            *tasks.warnings,
        ]
    )


def get_source_labels(study_task):
    source = study_task.task.source
    return {source.domain.images[row]: label for row, label in zip(source.rows, source.labels.tolist(), strict=True)}


def get_target_labels(study_task):
    target, labels = study_task.task.subsets[-1], study_task.ground_truth.labels.tolist()
    return {target.domain.images[row]: label for row, label in zip(target.rows, labels, strict=True)}


def get_directory_matches(study_task):
    """Return `TARGET=SOURCE` for each target directory. `SOURCE` is its class's source directories, or `?` if none."""
    source_labels = get_source_labels(study_task)

    def format_class(label):
        names = {path.parent.name for path, other in source_labels.items() if other == label}
        return "?" if label == UNKNOWN else "+".join(sorted(names))

    matches = {f"{path.parent.name}={format_class(label)}" for path, label in get_target_labels(study_task).items()}
    return " ".join(sorted(matches))

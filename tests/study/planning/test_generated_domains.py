"""Property: a generated list or directory tree gives the classes that it was generated with, or an InputError."""

import csv
import io
import random

from analysis.metrics import UNKNOWN
from tests.generated_domains import build_study_task, get_source_labels, get_target_labels, write_unique_image
from trainables.errors import InputError

NAMES = [
    "pear",
    "plum",
    "Q",
    "q",
    "grade2",
    "grade2-",
    "01",
    "1",
    "back pack",
    "café",
    "猫",
    "a,b",
    "St. Bernard",
]
CASE_COUNT = 200


def generate_numbers(generator, shared, private, unknown, *, is_renumbered):
    """Return the number of each class in the source's list and in the target's."""
    known = generator.sample(shared + private, len(shared + private))
    source = {name: number for number, name in enumerate(known)}
    if is_renumbered:  # a rotation, so that the directory names show it
        numbers = [source[name] for name in shared]
        target = dict(zip(shared, numbers[1:] + numbers[:1], strict=True))
    else:
        target = {name: source[name] for name in shared}
    scheme = generator.choice(["separate", "pooled", "negative"])
    for index, name in enumerate(unknown):
        target[name] = {"separate": len(known) + index, "pooled": len(known), "negative": -1}[scheme]
    return source, target


def format_list(generator, rows):
    """Return the bytes of a list file, with a random delimiter, header, line ending and encoding."""
    if generator.random() < 0.3:
        rows = [(path.replace("/", "\\"), label) for path, label in rows]
    if generator.random() < 0.5 and not any("," in str(label) for _, label in rows):
        separator = generator.choice([" ", "\t", ",", "  "])
        text = "".join(f"{path}{separator}{label}\n" for path, label in rows)
    else:
        delimiter, buffer = generator.choice(",;\t"), io.StringIO()
        header = generator.choice([("path", "label"), ("img_filename", "y"), ("Image ID", "Class")])
        table = [[*header, "notes"], *([*row, generator.choice(["", "seen,\ntwice"])] for row in rows)]
        order = generator.sample(range(3), 3)
        csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(
            [[row[i] for i in order] for row in table]
        )
        text = generator.choice(["", f"sep={delimiter}\n", "Images, by class\n\n"]) + buffer.getvalue()
    return text.replace("\n", generator.choice(["\n", "\r\n"])).encode(
        generator.choice(["utf-8", "utf-8-sig", "utf-16"])
    )


def generate_domain(generator, directory, name, domain_format, numbers):
    """Write one domain. Return its path relative to `directory`, and the class of each image."""
    subdirectory = generator.choice(["", "", "images/"])
    classes, rows = {}, []
    for class_name, number in numbers.items():
        for _ in range(generator.randint(2, 3)):
            parent = "" if domain_format.startswith("flat") else f"{class_name}/{subdirectory}"
            path = f"{name}/{parent}photo {len(rows)}.png"
            classes[write_unique_image(directory / path)] = class_name
            rows.append((path, class_name if domain_format.endswith("names") else number))
    if domain_format == "tree":
        return name, classes
    generator.shuffle(rows)
    (directory / f"{name}.txt").write_bytes(format_list(generator, rows))
    return f"{name}.txt", classes


def generate_case(seed, directory):
    generator = random.Random(seed)
    domain_formats = generator.choices(["tree", "names", "flat names", "numbers", "flat numbers"], [3, 1, 2, 4, 1], k=2)
    # Flat numbers and directories named by digits would be a different, equally valid, labeling.
    names = [name for name in NAMES if not (name.isdecimal() and "flat numbers" in domain_formats)]
    generator.shuffle(names)
    shared, private, unknown = ([names.pop() for _ in range(generator.randint(low, low + 2))] for low in (3, 0, 0))
    # A source-private Q and an unknown q would match loosely.
    unknown = [
        name for name in unknown if name.lower().strip("0-") not in [other.lower().strip("0-") for other in private]
    ]
    is_renumbered = "flat numbers" not in domain_formats and generator.random() < 0.4
    numbers = generate_numbers(generator, shared, private, unknown, is_renumbered=is_renumbered)
    return [
        generate_domain(generator, directory, *arguments)
        for arguments in zip("st", domain_formats, numbers, strict=True)
    ]


def test_generated_domains_load_with_expected_classes_or_are_rejected(tmp_path):
    rejections = []
    for seed in range(CASE_COUNT):
        directory = tmp_path / str(seed)
        (source, source_classes), (target, target_classes) = generate_case(seed, directory)
        try:
            study_task = build_study_task(directory, source=source, target=target)
        except InputError as error:
            rejections.append(str(error))
            continue
        source_labels = get_source_labels(study_task)
        class_to_label = {source_classes[path]: label for path, label in source_labels.items()}
        assert len(set(class_to_label.values())) == len(class_to_label), seed
        assert source_labels == {path: class_to_label[name] for path, name in source_classes.items()}, seed
        expected = {path: class_to_label.get(name, UNKNOWN) for path, name in target_classes.items()}
        assert get_target_labels(study_task) == expected, seed
    assert len(rejections) < CASE_COUNT / 5, rejections

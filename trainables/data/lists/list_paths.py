"""Resolving the paths of a list file to image files.

Rule: all paths of a list are relative to one *root*, which must contain every image. That way, files with the same name
in two domains are never mixed. The candidate roots are:

1. The list's directory, its parent, and the data directory.
2. Only if none of those contains any of the images: each directory beside the list, and, for a list written on another
   machine, each directory named like the last directory that all paths have in common.

    list file                   path                            image file
    office/lists/dslr.txt       dslr/mug/1.jpg                  office/dslr/mug/1.jpg
    office/dslr.txt             /home/user/dslr/mug/1.jpg       office/dslr/mug/1.jpg

It is an error if no root, or more than one, contains every image. If none has the exact names, case and Unicode normal
form are ignored. A path with no image extension is the stem of a file name.
"""

# Paths are strings here: on a list of 100,000 lines, pathlib takes several times as long.
# ruff: noqa: PTH100, PTH110, PTH112, PTH113, PTH118, PTH208

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from trainables.data.class_names import format_truncated_list, normalize_name
from trainables.data.image_directory import find_directories_by_name, has_image_extension, list_subdirectories
from trainables.errors import InputError


@dataclass(frozen=True)
class _Candidate:
    """A candidate root, with the list's paths relative to it."""

    root: Path
    paths: list[str]  # relative to `root`, unless they are absolute
    is_exact: bool = True  # if False, case and Unicode normal form are ignored, as on Windows and macOS

    def iterate_files(self) -> Iterator[str | None]:
        """Yield the file of each path, or None if it is missing."""
        root, index_stems = str(self.root), cache(_index_stems)
        index_names = cache(_index_folded_names)
        for path in self.paths:
            file = os.path.normpath(os.path.join(root, path))
            if not self.is_exact:
                file = _respell_path(file, index_names)
            if has_image_extension(file):
                yield file if os.path.isfile(file) else None
            else:
                directory, stem = os.path.split(file)
                matches = index_stems(directory).get(stem, [])
                if len(matches) > 1:
                    raise InputError(
                        f"{path} matches more than one file: {format_truncated_list(sorted(matches))}. "
                        "Add the extensions to the list"
                    )
                yield matches[0] if matches else None


def find_files(paths: Mapping[int, str], list_path: Path, data_directory: Path) -> list[Path]:
    return locate_images(paths, list_path, data_directory)[1]


def locate_images(paths: Mapping[int, str], list_path: Path, data_directory: Path) -> tuple[Path, list[Path]]:
    """Return the root and the file of each path. `paths` is keyed by line number."""
    listed_paths = list(paths.values())
    directory = Path(os.path.abspath(list_path)).parent
    roots = [Path("/")] if all(map(os.path.isabs, listed_paths)) else [directory, directory.parent, data_directory]
    candidates = _drop_duplicates(_Candidate(root, listed_paths) for root in roots)
    matches = _match_candidates(candidates)
    if not matches and not any(any(candidate.iterate_files()) for candidate in candidates):
        siblings = _list_sibling_candidates(listed_paths, list_path)
        fallbacks = _drop_duplicates(siblings + _list_relocated_candidates(listed_paths, (data_directory, directory)))
        matches = _match_candidates(fallbacks)
        candidates += fallbacks
    if not matches:
        raise _build_missing_images_error(paths, candidates, data_directory)
    if len(matches) > 1:
        raise InputError(
            f"its {len(listed_paths):,} paths, such as {listed_paths[0]}, match more than one directory: "
            f"{format_truncated_list(matches)}. Set --data to a directory that contains no other copy, or move the "
            "list into the directory that it describes, or make its paths absolute"
        )
    root, files = matches.popitem()
    return root, list(map(Path, files))


def _build_missing_images_error(
    paths: Mapping[int, str], candidates: list[_Candidate], data_directory: Path
) -> InputError:
    """Report the missing images of the candidate that has the fewest."""
    root_to_missing = {
        candidate.root: [number for number, file in zip(paths, candidate.iterate_files(), strict=True) if not file]
        for candidate in candidates
    }
    root, line_numbers = min(root_to_missing.items(), key=lambda item: len(item[1]))
    path = paths[line_numbers[0]]
    counts, example = f"{len(line_numbers):,} of its {len(paths):,}", f"{path} on line {line_numbers[0]}"
    if not has_image_extension(path) and (root / path).is_file():
        return InputError(
            f"{counts} files are not in a supported image format, such as {example}. Convert them to PNG or JPEG"
        )
    hint = ""
    if len(line_numbers) < len(paths):
        hint = f" The others are under {root}."
    elif re.search(r'[,;\t"]|^[^/ ]+ ', path):
        hint = " If the path is not the first column, add a header that names each column, such as `label path`."
    return InputError(
        f"{counts} images are not beside it or under {data_directory}, such as {example}.{hint} "
        "Correct those lines, or set --data to the directory that the paths are relative to"
    )


def _drop_duplicates(candidates: Iterable[_Candidate]) -> list[_Candidate]:
    key_to_candidate: dict[tuple[str, str], _Candidate] = {}
    for candidate in candidates:
        key_to_candidate.setdefault((os.path.realpath(candidate.root), candidate.paths[0]), candidate)
    return list(key_to_candidate.values())


def _match_candidates(candidates: list[_Candidate]) -> dict[Path, list[str]]:
    """Return the files under each root that contains all of them. Roots that link to the same files count once."""
    matches: dict[Path, list[str]] = {}
    for candidate in candidates:
        files = [file for file in takewhile(bool, candidate.iterate_files()) if file]
        if len(files) == len(candidate.paths) and not any(
            all(map(os.path.samefile, files, other_files)) for other_files in matches.values()
        ):
            matches[candidate.root] = files
    if not matches and any(candidate.is_exact for candidate in candidates):
        return _match_candidates([replace(candidate, is_exact=False) for candidate in candidates])
    return matches


def _list_sibling_candidates(listed_paths: list[str], list_path: Path) -> list[_Candidate]:
    """Return the directories beside the list.

    The directories of different splits often use the same file names, as MNIST-M's do. If one directory is named like
    the list, such as `test` for `test_labels.txt`, the directories with more images are therefore excluded.
    """
    siblings = [_Candidate(root, listed_paths) for root in list_subdirectories(list_path.absolute().parent)]
    named_siblings = [
        sibling for sibling in siblings if normalize_name(list_path.stem).startswith(normalize_name(sibling.root.name))
    ]
    if len(named_siblings) != 1 or not any(named_siblings[0].iterate_files()):
        return siblings
    if not all(named_siblings[0].iterate_files()):
        return named_siblings  # its missing images are reported, and are not taken from another split
    image_count = len(_index_stems(str(named_siblings[0].root)))
    return [sibling for sibling in siblings if len(_index_stems(str(sibling.root))) <= image_count]


def _list_relocated_candidates(listed_paths: list[str], search_roots: tuple[Path, ...]) -> list[_Candidate]:
    """Return the directories named like the last directory of the paths' common prefix, which is removed from them."""
    levels = zip(*(directory.split("/") for directory in set(map(os.path.dirname, listed_paths))), strict=False)
    prefix = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    names = [part for part in prefix if normalize_name(part) not in ("images", "", "..")]
    if not names:
        return []
    directories = {
        directory.resolve() for root in search_roots for directory in find_directories_by_name(names[-1], root)
    }
    roots = sorted(root for directory in directories for root in (directory, directory / "images") if root.is_dir())
    suffixes = [path.split("/", len(prefix))[-1] for path in listed_paths]
    return [_Candidate(root, suffixes) for root in roots]


def _index_stems(directory: str) -> dict[str, list[str]]:
    """Return the image files directly in `directory`, by stem."""
    stem_to_files = defaultdict(list)
    for name in filter(has_image_extension, _list_names(directory)):
        stem_to_files[name.rpartition(".")[0]].append(os.path.join(directory, name))
    return stem_to_files


def _respell_path(path: str, index_names: Callable[[str], dict[str, list[str]]]) -> str:
    """Replace each component that does not exist by the only entry that differs from it in case or normal form."""
    directory, name = os.path.split(path)
    if not name or os.path.exists(path):
        return path
    directory = _respell_path(directory, index_names)
    names = index_names(directory).get(_fold_name(name), [])
    return os.path.join(directory, names[0] if len(names) == 1 else name)


def _index_folded_names(directory: str) -> dict[str, list[str]]:
    folded_to_names = defaultdict(list)
    for name in _list_names(directory):
        folded_to_names[_fold_name(name)].append(name)
    return folded_to_names


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _list_names(directory: str) -> list[str]:
    return os.listdir(directory) if os.path.isdir(directory) and os.access(directory, os.R_OK) else []

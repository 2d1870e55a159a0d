"""Validation of the non-image files in a domain's directory, so that skipping them never drops a class silently."""

import mimetypes
from pathlib import Path

from trainables.data.class_names import format_truncated_list
from trainables.errors import InputError

UNSUPPORTED_EXTENSIONS = {
    *(".jp2", ".j2k", ".jpf", ".jpx", ".jpc", ".j2c", ".jxl", ".jxr", ".exr", ".hdr", ".tga", ".pcx", ".pbm", ".pnm"),
    *(".pfm", ".dib", ".psd", ".svg", ".eps", ".sgi", ".xbm", ".dds", ".qoi", ".mpo", ".apng", ".ico"),
    *(".dcm", ".dicom", ".nii", ".nrrd", ".mha", ".svs", ".czi", ".fits", ".fit"),
    *(".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
METADATA_EXTENSIONS = {".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".yml", ".db", ".ini"}


def check_skipped_files(directory: Path, skipped: list[Path], empty_directories: list[Path]) -> list[str]:
    """Reject dangling links and class directories of unsupported images, and return warnings about other files.

    Args:
        skipped: The entries under `directory` that are neither directories nor files with an image extension.
        empty_directories: The directories at the level of classes that contain no image.
    """
    dangling_links = [
        f"{path} -> {path.readlink()}"
        for path in skipped
        if path.is_symlink() and not path.exists() and path.suffix.lower() not in mimetypes.types_map
    ]
    if dangling_links:
        raise InputError(
            f"{directory} has dangling links, which may be classes ({len(dangling_links):,} in all): "
            f"{format_truncated_list(dangling_links, 20)}. Restore their targets, or delete the links"
        )
    unsupported_files = [path for path in skipped if path.suffix.lower() in UNSUPPORTED_EXTENSIONS]
    if unreadable_directories := _select_ancestors(empty_directories, unsupported_files):
        raise InputError(
            f"{directory} has directories whose images are all in an unsupported format "
            f"({len(unreadable_directories):,} in all): {format_truncated_list(unreadable_directories, 20)}. Convert "
            f"the {_format_extensions(unsupported_files)} files to PNG or JPEG, or move those directories elsewhere"
        )
    warnings = []
    if empty_directories:
        names = format_truncated_list(path.name for path in empty_directories)
        warnings.append(f"In {directory}, these directories have no images, and are not classes: {names}.")
    if unsupported_files:
        warnings.append(
            f"In {directory}, files in an unsupported image format ({_format_extensions(unsupported_files)}) are "
            f"skipped: {len(unsupported_files):,} in all, such as {unsupported_files[0]}."
        )
    return warnings


def find_unreadable_directories(skipped: list[Path], empty_directories: list[Path]) -> tuple[str, ...]:
    """Return the names of the directories whose files may be images in another form, such as archives or arrays."""
    data_files = [path for path in skipped if path.suffix.lower() not in METADATA_EXTENSIONS and path.name != "README"]
    return tuple(directory.name for directory in _select_ancestors(empty_directories, data_files))


def _select_ancestors(directories: list[Path], files: list[Path]) -> list[Path]:
    """Return the `directories` that contain one of `files`, at any depth."""
    ancestors = {ancestor for parent in {file.parent for file in files} for ancestor in (parent, *parent.parents)}
    return [directory for directory in directories if directory in ancestors]


def _format_extensions(paths: list[Path]) -> str:
    return format_truncated_list(sorted({path.suffix.lower() for path in paths}))

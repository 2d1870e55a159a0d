"""The API functions that read a study's results.

`folder` is a study directory, a report that `run` returned, or a dict that was run in its default directory.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from study.api.torch_state import preserve_torch_state
from study.config.arguments.locations import (
    DirectoryArgument,
    PathArgument,
    resolve_study_directory,
    to_optional_path,
)
from study.reporting.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    import pandas as pd

    from study.reporting.report import Report


def status(folder: DirectoryArgument) -> "pd.DataFrame":
    """Return the run counts of the study directory `folder`, by phase and status, also while the study runs.

    Runs without a result have the status `pending`.
    """
    import pandas as pd

    from study.storage.store import StoreReader

    directory = resolve_study_directory(folder)
    phases = StoreReader(directory).read_status().phases
    _print_code_changes(directory)
    return pd.DataFrame(list(phases.values()), index=pd.Index(list(phases), name="phase")).fillna(0).astype(int)


def report(folder: DirectoryArgument, *, metric: str | None = None, width: str | float | None = None) -> "Report":
    """Write the CSV files, figures and HTML page from the finished runs in `folder`, and return them as a report.

    Args:
        metric: Report this metric instead of the study's. It changes neither the selection nor `runs.csv`.
        width: Use this width instead of `report.width`: `"column"`, `"page"` or inches.
    """
    with pause_garbage_collection():  # also during the imports
        from study.reporting.report import write_report
        from study.reporting.snapshot import StudySnapshot
        from study.storage.store import StoreReader

        return write_report(StudySnapshot(StoreReader(resolve_study_directory(folder))), metric, width)


def export(
    folder: DirectoryArgument,
    *,
    model: bool = False,
    onnx: bool = False,
    predictions: bool = False,
    where: Mapping[str, Any] | None = None,
    data: PathArgument | None = None,
) -> list[Path]:
    """Write the best configurations to `best/` as study files, and return the paths of the written files.

    Args:
        model: Also write each configuration's trained model. A model whose weights were deleted is retrained.
        onnx: Also write each trained model as an ONNX file. This needs the `onnx` extra.
        predictions: Also write a CSV file of the target predictions for each seed.
        where: Select only from the cells with these axis values, such as `{"batch_size": 36}`.
        data: The directory of the built-in data sets, for retraining.
    """
    from study.config.directories import resolve_data_directory
    from study.reporting.embedded_code import describe_embedded_code
    from study.reporting.export.best_directory import write_exports
    from study.reporting.snapshot import StudySnapshot
    from study.storage.store import StoreReader

    directory = resolve_study_directory(folder)
    snapshot, retrain = StudySnapshot(StoreReader(directory)), None
    if model or onnx:
        from study.commands.retrain import retrain_run  # imported here because it imports torch

        retrain = partial(retrain_run, data_directory=resolve_data_directory(to_optional_path(data)))
    with preserve_torch_state() if retrain else nullcontext():
        paths = write_exports(snapshot, where or {}, predictions=predictions, model=model, onnx=onnx, retrain=retrain)
    _print_code_changes(directory)
    for path in paths:
        if path.suffix == ".safetensors" and (description := describe_embedded_code(path)):
            print(description)
    return paths


def predict(
    model: PathArgument,
    images: PathArgument,
    *,
    out: PathArgument | None = None,
    threshold: float | str | None = None,
    features: PathArgument | None = None,
    trust_code: bool = False,
    force: bool = False,
) -> "pd.DataFrame":
    """Classify images, and return a DataFrame with `path`, `prediction`, `best_class` and `unknown_score`.

    Args:
        model: A model file written by `export`.
        images: A directory, a list file or one image.
        out: Also write the DataFrame to this CSV file.
        threshold: Predict unknown above this unknown score, instead of the model's threshold. `"none"` rejects nothing.
        features: Write the feature vectors, one row per image, to this .npy file.
        trust_code: Allow executing the code of a custom method, if the model needs it to predict.
        force: Overwrite `out` and `features` even if they are not earlier outputs of this function.
    """
    from study.commands.predict import predict_images

    with preserve_torch_state():
        return predict_images(
            Path(model),
            Path(images),
            to_optional_path(out),
            threshold,
            to_optional_path(features),
            trust_code=trust_code,
            force=force,
        )


def _print_code_changes(directory: Path) -> None:
    from study.storage.code_changes import describe_code_changes

    for line in describe_code_changes(directory):
        print(line)

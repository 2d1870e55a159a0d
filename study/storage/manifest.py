"""The content of `store/manifest.json`: the configurations and runs of the study, as of its latest `study run`.

A field's name is its stored key, unless the field has an `alias`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from analysis.metadata import PublishedScore, SearchInfo, StudyMetadata

FORMAT_VERSION = 1

Phase = Literal["grid", "search", "confirm", "default", "sensitivity"]
ThresholdRule = float | Literal["fitted", "consensus", "none"]
Digest = Annotated[str, Field(pattern="^[0-9a-f]+$")]  # it is used as a file name, so it must not be a path


@dataclass(frozen=True)
class ScoringConfig:
    """The settings that `study.scoring.scorer` applies to a run's outputs. They are not part of the run hash."""

    ground_truth_digest: Digest | None = field(metadata={"alias": "truth"})  # None if the target has no labels
    # `reject_threshold`. None is the method's threshold. `consensus` is `fitted` in a label-free search: a run votes at
    # its method's threshold, and is reported at its entry's `consensus_threshold`.
    threshold: ThresholdRule | None = None
    metric: str | None = None  # the study's metric, if `threshold` is `fitted`


@dataclass
class ManifestEntry:
    """One configuration, in one cell and phase."""

    cell: int
    phase: Phase
    raw_settings: dict[str, Any] = field(metadata={"alias": "given"})  # the settings that were specified or tuned
    values: dict[str, Any]  # the resolved value of every setting that it uses
    metric: str | None
    scoring: ScoringConfig
    seeds: list[int]
    runs: dict[int, Digest] = field(default_factory=dict)  # run hashes by seed, for the seeds scheduled so far
    label_free: dict[int, float] = field(default_factory=dict)  # label-free scores by seed, once its pool is scored
    consensus_threshold: float | None = None  # fitted on the pseudo-labels, once its pool is scored
    trial: int | None = None
    first_rung_score: float | None = None  # the trial's score after a part of its first seed
    rung_step: int | None = None  # while the trial has not passed its first rung, the step at which it is scored
    stopped: bool = False  # it gets no more runs: its trial was pruned, or other shards have its other seeds
    varied: str | None = None  # the setting that a sensitivity point varies; None for the center point


@dataclass(frozen=True)
class Manifest:
    """Everything besides the runs' directories that a report needs."""

    metadata: StudyMetadata = field(metadata={"alias": "layout"})
    entries: list[ManifestEntry]
    searches: list[SearchInfo]
    versions: dict[str, str]  # of each method, by its label
    packages: dict[str, str]  # their versions, where the study was last run
    images: dict[str, Digest]  # by task: the name of the file that lists its images
    published: list[PublishedScore]  # a copy, for use on a machine that does not have `published_from`
    published_from: str | None
    style: dict[str, str] = field(default_factory=dict)  # a copy, for a machine that does not have `style_from`
    style_from: str | None = None
    format: int = FORMAT_VERSION


_MANIFEST_ADAPTER = TypeAdapter(Manifest)


def serialize_manifest(manifest: Manifest) -> bytes:
    return _MANIFEST_ADAPTER.dump_json(manifest, by_alias=True)


def parse_manifest(content: object) -> Manifest | None:
    """Return None if `content`, which is parsed JSON, is not a valid manifest."""
    try:
        return _MANIFEST_ADAPTER.validate_python(content)
    except ValidationError:
        return None

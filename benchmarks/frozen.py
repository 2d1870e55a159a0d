"""DANCE with a frozen ResNet-50 on Office-31: its H-score at the defaults, and its step time against fine-tuning."""

import sys
import tempfile
import time
from pathlib import Path

import study
from study.config.directories import resolve_data_directory
from study.config.loader import load_document
from study.planning.plan import build_plan
from trainables.runtime.device import configure_device
from trainables.training.trainer import build_trainer

STUDY_YAML = "{pair: office31, setting: open_partial, method: dance, backbone: resnet50, freeze: true, steps: 500}"
MIN_H_SCORE = 74
MIN_SPEEDUP = 200


def measure_step_seconds(study_path: Path, step_count: int, *, freeze: bool) -> float:
    document = load_document(str(study_path), {"pair": "dslr->webcam", "freeze": freeze})
    plan = build_plan(document, resolve_data_directory(None))
    plan.prepare_cache()
    trainer = build_trainer(plan.cells[0].base.build_run_spec(0), configure_device())
    trainer.train_until(1)
    start_time = time.perf_counter()
    trainer.train_until(1 + step_count)
    return (time.perf_counter() - start_time) / step_count


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        (study_path := Path(directory, "frozen.yaml")).write_text(STUDY_YAML)
        h_score = study.run(study_path, out=Path(directory, "out")).summary["h_score_mean"].mean()
        frozen_seconds = measure_step_seconds(study_path, 300, freeze=True)
        fine_tuning_seconds = measure_step_seconds(study_path, 2, freeze=False)
    speedup = fine_tuning_seconds / frozen_seconds
    print(f"Mean H-score {h_score:.1f}")
    print(f"A step takes {frozen_seconds * 1000:.1f} ms frozen, {fine_tuning_seconds:.1f} s fine-tuned: {speedup:.0f}×")
    sys.exit(0 if h_score >= MIN_H_SCORE and speedup >= MIN_SPEEDUP else 1)


if __name__ == "__main__":
    main()

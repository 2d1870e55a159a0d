"""Runs that are interleaved in one worker, compared with sequential runs. On a CPU they are bit-identical."""

import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.runs import METHOD_CASES, build_spec, build_striped_task, run_jobs
from trainables.runtime import job_file_client
from trainables.runtime.device import configure_device
from trainables.storage.run_directory import RunDirectory
from trainables.training.curves.recorder import CurveRecorder
from trainables.training.worker import LocalDriver, Worker

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")

CUSTOM_METHODS = """
import random

import numpy as np
import torch

from trainables.methods.dance import Dance

CALLS = []


class Stateful(Dance):
    step_count = 0

    def add_heads(self):
        super().add_heads()
        print("seed", self.problem.seed)

    def start_stage(self, target):
        with torch.no_grad():
            for _ in range(3):
                yield
                self.classifier.weight.mul_(1 + random.random() + np.random.random() + torch.rand(()).item())

    def loss(self, batch):
        CALLS.append(None)
        Stateful.step_count += 1
        weight = len(CALLS) / Stateful.step_count**2 + random.random() + np.random.random()
        return {name: weight * term for name, term in super().loss(batch).items()}


class Raising(Dance):
    def loss(self, batch):
        if batch.progress > 0.3:
            raise (SystemExit if self.problem.seed else ValueError)("no more")
        return super().loss(batch)
"""


@pytest.fixture(autouse=True)
def deterministic_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def custom_methods(tmp_path):
    (path := tmp_path / "custom.py").write_text(CUSTOM_METHODS)
    return path


def create_worker(slot_count, **options):
    driver = LocalDriver()
    return driver, Worker(configure_device(), driver.files, slot_count, **options)


def train_runs(specs, directory, slot_count):
    driver, worker = create_worker(slot_count)
    paths = [directory / str(index) for index in range(len(specs))]
    job_results = run_jobs(driver, worker, map(driver.create_request, specs, paths))
    assert all(job_result.was_shared == (slot_count > 1) for job_result in job_results)
    return list(map(RunDirectory, paths))


def compute_difference(first, second):
    """Return the largest difference between two runs' losses and predictions."""
    arrays = []
    for run in (first, second):
        assert run.read_result().status == "complete", run.read_result().error
        outputs = run.read_outputs()
        arrays.append(
            np.nan_to_num(np.concatenate([outputs.logits.ravel(), outputs.unknown_scores, *outputs.losses.values()]))
        )
    return np.abs(arrays[0] - arrays[1]).max()


def assert_matches_sequential_runs(specs, directory, slot_count):
    interleaved = train_runs(specs, directory / "interleaved", slot_count)
    sequential, repeated = (train_runs(specs, directory / name, 1) for name in ("sequential", "repeated"))
    for spec, *runs in zip(specs, interleaved, sequential, repeated, strict=True):
        difference, noise = compute_difference(*runs[:2]), compute_difference(*runs[1:])
        print(f"{spec.method}: {difference:.2g} from the sequential run; two sequential runs differ by {noise:.2g}")
        assert difference <= (4 * noise if HAS_GPU else 0), spec.method
    return interleaved


@pytest.mark.parametrize("backbone", ["small", pytest.param("resnet50", marks=needs_gpu)])
def test_method_interleaved_with_seven_others_matches_sequential_run(backbone, tmp_path):
    settings = {"backbone": backbone, "steps": 20, "flip": True, "crop": True, "lr": 1e-3}
    if backbone == "resnet50":
        settings |= {"image_size": 32, "batch_size": 36}
    specs = [build_spec(**method, seed=seed, **settings) for seed, method in enumerate(METHOD_CASES.values())]
    runs = assert_matches_sequential_runs(specs, tmp_path, 8)
    assert not [run.path for run in runs if (run.path / "log.txt").exists()]  # as after a fallback to eager steps


def test_custom_method_with_global_state_matches_sequential_run_and_has_separate_log(custom_methods, tmp_path):
    specs = [build_spec(f"{custom_methods}:Stateful", seed, lr=1e-3) for seed in range(3)] + [build_spec("dann")]
    module_names = {name for name in sys.modules if name.startswith("_user_")}
    runs = assert_matches_sequential_runs(specs, tmp_path, 4)
    for seed, run in enumerate(runs[:3]):
        assert [line for line in (run.path / "log.txt").read_text().splitlines() if "seed" in line] == [f"seed {seed}"]
    assert {name for name in sys.modules if name.startswith("_user_")} == module_names


def test_failed_and_diverged_runs_do_not_disturb_the_others(custom_methods, tmp_path):
    valid_specs = [build_spec("dann", seed, steps=60) for seed in range(2)]
    failing_specs = [build_spec(f"{custom_methods}:Raising", seed) for seed in range(2)] + [build_spec(lr=1e30)]
    runs = train_runs([valid_specs[0], *failing_specs, valid_specs[1]], tmp_path / "interleaved", 3)
    assert [run.read_result().reason for run in runs[1:3]] == ["ValueError: no more", "SystemExit: no more"]
    assert runs[3].read_result().status == "diverged"
    assert list(map(compute_difference, runs[::4], train_runs(valid_specs, tmp_path / "sequential", 1))) == [0, 0]


def test_free_slot_is_refilled_before_long_run_completes(tmp_path):
    specs = [
        build_spec("source_only", seed, steps=steps) for seed, steps in enumerate([3000 if HAS_GPU else 300, 5, 5, 5])
    ]
    driver, worker = create_worker(2)
    requests = [driver.create_request(spec, tmp_path / str(spec.seed)) for spec in specs]
    assert [result.job_id for result in worker.run_jobs(requests)] == [requests[index].job_id for index in (1, 2, 3, 0)]


def test_train_seconds_of_interleaved_runs_sum_to_no_more_than_the_elapsed_time(tmp_path):
    specs = [build_spec(seed=seed, steps=100) for seed in range(4)]
    start_time = time.perf_counter()
    runs = train_runs(specs, tmp_path, 4)
    assert 0 < sum(run.read_result().train_seconds for run in runs) <= time.perf_counter() - start_time


def test_run_with_blocked_upload_does_not_block_the_others(tmp_path, monkeypatch):
    (driver, worker), is_unblocked, results = create_worker(2), threading.Event(), []
    blocked = driver.create_request(build_spec(), tmp_path / "blocked", 1)
    free, write_chunks = driver.create_request(build_spec(), tmp_path / "free"), driver.files.write_chunks

    def write_chunks_when_unblocked(key, chunks):
        assert key.job_id == free.job_id or is_unblocked.wait(60)
        write_chunks(key, chunks)

    monkeypatch.setattr(job_file_client, "MAX_ATTACHMENT_BYTES", 0)
    monkeypatch.setattr(driver.files, "write_chunks", write_chunks_when_unblocked)
    worker.submit_job(blocked)
    worker.submit_job(free)
    while not results:
        results += worker.poll_jobs()
    is_unblocked.set()
    results += worker.run_jobs([])
    assert [driver.store_result(result).status for result in results] == ["complete", "stopped"]


@needs_gpu
def test_interleaved_runs_read_one_copy_of_data(tmp_path):
    driver, worker = create_worker(2)
    for seed in range(2):
        worker.submit_job(driver.create_request(build_spec(seed=seed, steps=500), tmp_path / str(seed)))
        worker.poll_jobs()
    first, second = (trainer.loader.target._resident for trainer in worker.trainers)
    assert first.is_cuda
    assert first is second
    worker.run_jobs([])


@needs_gpu
def test_device_memory_does_not_grow_over_100_runs(tmp_path):
    driver, worker = create_worker(8)
    spec = build_spec(backbone="resnet18", image_size=32, batch_size=36, steps=10)
    for seed in range(100):
        worker.submit_job(driver.create_request(replace(spec, seed=seed), tmp_path / str(seed)))
    reserved_bytes = []
    while not worker.is_idle:
        for job_result in worker.poll_jobs():
            reserved_bytes.append(torch.cuda.memory_reserved())
            driver.store_result(job_result)
    print("MB reserved after each tenth run:", [byte_count // 10**6 for byte_count in reserved_bytes[9::10]])
    assert {RunDirectory(path).read_result().status for path in tmp_path.iterdir()} == {"complete"}
    assert reserved_bytes[99] <= reserved_bytes[9]


@needs_gpu
def test_slot_count_follows_measured_memory(tmp_path):
    task, peak_job_counts = build_striped_task(224), []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, 6e9 / torch.cuda.mem_get_info()[1]))
    try:
        for batch_size in (2, 24):
            (driver, worker), job_counts = create_worker(8, fit_to_memory=True), []
            spec = build_spec(backbone="resnet18", image_size=224, batch_size=batch_size, steps=300, task=task)
            for seed in range(6):
                worker.submit_job(driver.create_request(replace(spec, seed=seed), tmp_path / f"{batch_size}-{seed}"))
            while not worker.is_idle:
                for job_result in worker.poll_jobs():
                    driver.store_result(job_result)
                job_counts.append(len(worker.trainers))
            peak_job_counts.append(max(job_counts))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert {RunDirectory(path).read_result().reason for path in tmp_path.iterdir()} == {None}
    assert peak_job_counts[0] > peak_job_counts[1]


@needs_gpu
@pytest.mark.parametrize("method", ["dance", "ovanet_negatives", "example"])
def test_curve_points_neither_synchronize_nor_change_interleaved_runs(method, tmp_path, monkeypatch):
    launch_point = CurveRecorder.launch_point

    def launch_point_without_synchronizing(recorder, is_stop_requested):
        torch.cuda.set_sync_debug_mode("error")  # the point has one batch, so no other run executes in between
        try:
            return (yield from launch_point(recorder, is_stop_requested))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(CurveRecorder, "launch_point", launch_point_without_synchronizing)
    settings = {
        "backbone": "resnet18",
        "pretrained": False,
        "image_size": 32,
        "batch_size": 36,
        "steps": 3000,
        "lr": 1e-3,
    }
    specs, runs = [build_spec(**METHOD_CASES[method], seed=seed, **settings) for seed in range(2)], {}
    for name in ("off", "on", "repeated"):
        (driver, worker), paths = create_worker(2), [tmp_path / name / str(spec.seed) for spec in specs]
        requests = list(map(driver.create_request, specs, paths))
        start_time = time.perf_counter()
        run_jobs(driver, worker, [replace(request, record_curve=name == "on") for request in requests])
        print(f"{method}, {name}: {time.perf_counter() - start_time:.2f} s")
        runs[name] = list(map(RunDirectory, paths))
    for without_curve, with_curve, repeated in zip(*runs.values(), strict=True):
        assert [point.step for point in with_curve.read_curve().points] == list(range(300, 3000, 300))
        assert compute_difference(with_curve, repeated) <= 4 * compute_difference(without_curve, repeated)

"""Training on this machine's device, through the function that the Tune trainable wraps.

These tests need only a stock PyTorch image. With no GPU, most run on the CPU and the rest are skipped.
"""

import numpy as np
import pytest
import torch

from tests.runs import METHOD_CASES, build_spec, build_striped_task
from trainables.loaders import array_reader
from trainables.methods.registry import METHODS
from trainables.runtime.device import DeviceConfig, configure_device
from trainables.runtime.failures import FailureKind
from trainables.storage.run_directory import RunDirectory
from trainables.training.graphed_step import EAGER_STEPS
from trainables.training.trainer import build_trainer
from trainables.training.worker import LocalDriver, Worker, execute_run

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("settings", METHOD_CASES.values(), ids=METHOD_CASES)
def test_method_trains_resumes_and_classifies_known_images(settings, tmp_path):
    task = build_striped_task()
    spec = build_spec(**settings, task=task, steps=80, batch_size=16, augment="weak")
    assert execute_run(spec, tmp_path, 55).status == "stopped"
    result = execute_run(spec, tmp_path)
    assert (result.status, result.steps_done) == ("complete", 80), result.error
    assert result.environment["device"].startswith("CPU") != torch.cuda.is_available()
    is_known = task.true_classes != "4"
    assert (RunDirectory(tmp_path).read_outputs().logits.argmax(1).astype(str) == task.true_classes)[
        is_known
    ].mean() > 0.9


def test_resumed_resnet_is_close_to_uninterrupted_run(tmp_path):
    spec = build_spec(backbone="resnet18", image_size=32, steps=4, lr=1e-4, flip=True, crop=True)
    for path, until in ((tmp_path / "uninterrupted", None), (tmp_path / "resumed", 2), (tmp_path / "resumed", None)):
        assert execute_run(spec, path, until).error is None
    uninterrupted, resumed = (RunDirectory(tmp_path / name).read_outputs() for name in ("uninterrupted", "resumed"))
    np.testing.assert_allclose(resumed.logits, uninterrupted.logits, atol=0.3)


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_float32_step_on_gpu_matches_cpu(method, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, values: values)  # masks differ between devices
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    spec = build_spec(method, flip=True, crop=True, invert=0.5)
    trainers = [
        build_trainer(spec, DeviceConfig(torch.device(name), uses_fused_kernels=name == "cuda"))
        for name in ("cpu", "cuda")
    ]
    for trainer in trainers:
        trainer.train_until(1)
    cpu_state, gpu_state = (trainer.get_state() for trainer in trainers)
    for name in cpu_state.keys() - {"seconds"}:
        np.testing.assert_allclose(gpu_state[name], cpu_state[name], rtol=1e-2, atol=2e-3, err_msg=name)


@needs_gpu
@pytest.mark.parametrize("resident_fraction", [0, 0.25])
def test_step_does_not_synchronize_with_gpu(resident_fraction, monkeypatch):
    monkeypatch.setattr(array_reader, "MAX_RESIDENT_FRACTION", resident_fraction)
    trainer = build_trainer(build_spec(backbone="resnet18", image_size=32, flip=True, crop=True), configure_device())
    trainer.train_until(EAGER_STEPS + 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer._launch_step()
        trainer.losses.start_transfer()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trainer.train_until(trainer.step)
    assert [np.isfinite(values).sum() for values in trainer.losses.values.values()] == [EAGER_STEPS + 2] * 4


@needs_gpu
def test_out_of_memory_error_is_detected_and_leaves_process_usable(tmp_path):
    spec = build_spec(backbone="resnet50", image_size=224, batch_size=48, steps=1)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    try:
        driver = LocalDriver()
        [job_result] = Worker(configure_device(), driver.files).run_jobs(
            [driver.create_request(spec, tmp_path / "large")]
        )
        assert job_result.failure is FailureKind.GPU_OUT_OF_MEMORY
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert execute_run(build_spec(), tmp_path / "small").status == "complete"

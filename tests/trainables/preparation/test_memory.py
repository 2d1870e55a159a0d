"""Memory estimates, compared with a worker's memory as the kernel measures it in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import build_spec, build_striped_task
from trainables.preparation.resource_estimates import PROCESS_BYTES, estimate_cpu_memory
from trainables.runtime.process import get_worker_environment

PEAK_RATIO_SCRIPT = """
import psutil, timm, torch
from tests.runs import build_spec, build_striped_task
from trainables.preparation.resource_estimates import estimate_cpu_memory
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer

torch.set_num_threads(1)
spec = build_spec(backbone="resnet18", pretrained=False, image_size=128, batch_size=24)
shared_bytes = psutil.Process().memory_info().shared
build_trainer(spec, DeviceConfig(torch.device("cpu"))).train_until(2)
peak_bytes = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(estimate_cpu_memory(build_striped_task(128), spec) / (peak_bytes - shared_bytes))
"""
ALLOCATION_SCRIPT = """
import resource, threading

def allocate_buffer():
    return len(b"x" * 2**26)

def count_page_faults():
    allocate_buffer()
    initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(10):
        allocate_buffer()
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_count)

threading.Thread(target=count_page_faults).start()
"""


def run_measurement(script, environment):
    root = Path(__file__).parents[3]
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, cwd=root)
    return float(output.splitlines()[-1])


def test_estimate_is_near_measured_peak():
    assert 0.95 < run_measurement(PEAK_RATIO_SCRIPT, get_worker_environment()) < 1.5


def test_derived_weights_are_not_counted_per_image():
    """This network standardizes its 94 MB of weights in every pass. At 16 pixels, its activations are small."""
    small, large = (
        estimate_cpu_memory(
            build_striped_task(), build_spec(backbone="resnetv2_50x1_bit", pretrained=False, batch_size=size)
        )
        for size in (8, 9)
    )
    assert 0 < large - small < 10**7


def test_worker_thread_reuses_freed_memory():
    assert (
        run_measurement(ALLOCATION_SCRIPT, get_worker_environment())
        < 32 * 10
        <= run_measurement(ALLOCATION_SCRIPT, {"GLIBC_TUNABLES": ""})
    )


@pytest.mark.parametrize(("method", "view_count"), [("source_only", 2), ("dance", 2), ("ovanet_negatives", 3)])
def test_memory_per_image_is_proportional_to_view_count(method, view_count):
    def estimate_bytes_per_image(method):
        small, large = (
            estimate_cpu_memory(build_striped_task(), build_spec(method, batch_size=size)) for size in (8, 9)
        )
        return large - small

    assert estimate_bytes_per_image(method) == pytest.approx(
        estimate_bytes_per_image("dance_contrastive") * view_count / 3, abs=2
    )


def test_estimate_builds_no_network_once_cache_is_populated(monkeypatch):
    spec = build_spec(image_size=21)
    monkeypatch.delattr("trainables.models.memory_profile.build_standard_network")
    assert estimate_cpu_memory(build_striped_task(21), spec) > PROCESS_BYTES

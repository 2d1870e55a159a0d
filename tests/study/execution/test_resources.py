"""The number of workers and concurrent runs, given the nodes' cores, GPUs and memory."""

import os
import subprocess
import sys

from study.execution.resources import ResourceOptions, WorkerResources, compute_slot_count
from tests.studies import STEP_LOGGING_METHOD, load_plan, read_step_log, run_command, run_without_ray, write_study
from trainables.preparation.resource_estimates import estimate_cpu_memory
from trainables.runtime.process import count_usable_cores

NODES = [{"CPU": 16, "GPU": 4}, {"CPU": 64, "GPU": 2}, {"CPU": 8}]
DEFERRED_VIEWS_METHOD = """
from trainables.methods.dance import Dance


class DeferredViews(Dance):
    def start_stage(self, target):
        self.selected_views = super().views()

    def views(self):
        return self.selected_views
"""


def test_slot_count_distributes_few_runs_over_all_gpus():
    assert [compute_slot_count(8, run_count, gpu_count=4) for run_count in (3, 9, 100)] == [1, 3, 8]


def test_worker_count_is_one_per_core_or_gpu():
    gpu_worker = WorkerResources(uses_gpu=True)
    assert [
        ResourceOptions().count_workers(NODES, WorkerResources()),
        ResourceOptions().count_workers(NODES, gpu_worker),
        ResourceOptions(gpus=2).count_workers(NODES, gpu_worker),
        ResourceOptions(workers=5).count_workers(NODES, gpu_worker),
    ] == [88, 6, 2, 5]


def test_usable_core_count_is_limited_by_affinity_and_slurm():
    script = "from trainables.runtime.process import count_usable_cores; print(count_usable_cores())"
    affinity_script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert subprocess.check_output([sys.executable, "-c", affinity_script + script]) == b"1\n"
    slurm_environment = os.environ | {"SLURM_CPUS_PER_TASK": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=slurm_environment) == b"1\n"


def test_gpu_count_above_available_count_is_rejected(tmp_path):
    result = run_command("run", write_study(tmp_path), "--gpus", 99, cwd=tmp_path)
    assert result.returncode == 2
    assert "--gpus is 99, but the number of GPUs visible to this process is" in result.stderr


def test_runs_train_sequentially_when_memory_estimate_exceeds_limit(tmp_path):
    (tmp_path / "step_logger.py").write_text(STEP_LOGGING_METHOD)
    path, step_log = write_study(tmp_path, method="step_logger.py:StepLogger"), tmp_path / "steps.log"
    result = run_command("run", path, cwd=tmp_path, SLURM_MEM_PER_NODE="1500", STEP_LOG=str(step_log), COLUMNS="200")
    assert result.returncode == 0, result.stderr
    assert "Training 1 at a time" in result.stdout
    assert ("because a run may need" in result.stdout) == (count_usable_cores() > 1)
    seeds, glibc_tunables = read_step_log(step_log)
    assert "".join(seeds) == "000011112222"
    assert all("glibc.malloc.mmap_max=0" in value for value in glibc_tunables)


def test_method_may_select_its_views_in_start_stage(tmp_path):
    (tmp_path / "deferred.py").write_text(DEFERRED_VIEWS_METHOD)
    execution = run_without_ray(write_study(tmp_path, seeds=1, method="deferred.py:DeferredViews"), tmp_path / "out")
    assert execution.runs["status"].tolist() == ["complete"]


def test_largest_run_of_search_has_max_batch_size_and_max_image_size(tmp_path):
    space = {"batch_size": [8, 64], "image_size": {"low": 16, "high": 48}}
    plan = load_plan(write_study(tmp_path, method="dance", image_size=16, search={"trials": 3, "space": space}))
    plan.prepare_cache()
    _, largest_spec = max(plan.list_boundary_runs(per_batch_size=True), key=lambda run: estimate_cpu_memory(*run))
    assert (largest_spec.settings.batch_size, largest_spec.settings.image_size) == (64, 48)

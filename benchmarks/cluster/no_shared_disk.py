"""Checks that nodes which see neither the study, the data nor the cache train a study exactly. It needs root.

A grid and a search, with a custom method and a weights file, must equal local studies bit for bit. A second study
must transfer no image again, and a node that joins late must get runs.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.cluster.hosts import read_run_hosts, wait_until
from benchmarks.cluster.isolated_cluster import (
    HEAD_ADDRESS,
    HEAD_HOST,
    TIMEOUT_SECONDS,
    IsolatedCluster,
    assert_same_outputs,
    create_isolated_cluster,
    read_runs,
)
from trainables.models.backbones import build_small_network
from trainables.storage.run_directory import RunDirectory

IMAGE_SIZE, IMAGES_PER_CLASS = 32, 150
CLASS_COUNTS = {"source": 3, "target": 4}
IMAGE_BYTES = sum(CLASS_COUNTS.values()) * IMAGES_PER_CLASS * IMAGE_SIZE**2 * 3
TASK_YAML = f"""
source: source
target: target
method: probed.py:Probed
backbone: small
weights: weights.safetensors
image_size: {IMAGE_SIZE}
batch_size: 8
steps: 18
"""
STUDY_YAMLS = {
    "grid": "seeds: 2\ngrid: {lr: [0.01, 0.03]}",
    "search": "seeds: 1\nsearch: {trials: 6, seeds: 1, space: [tau, lr]}",
    "second": "seeds: 2\nlr: 0.02",
    "late": "seeds: 100\nlr: 0.005",
}
ADDRESS_OPTION = f"--address={HEAD_ADDRESS}"
FIRST_HOST, LATE_HOST = 2, 3


def write_project(directory: Path) -> None:
    """Write the study files, the backbone's weights, and noise images whose brightness depends on the class."""
    rng = np.random.default_rng(0)
    for domain, class_count in CLASS_COUNTS.items():
        for label in range(class_count):
            (class_directory := directory / domain / f"class{label}").mkdir(parents=True)
            images = rng.integers(0, 200, (IMAGES_PER_CLASS, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8) + np.uint8(9 * label)
            for index, image in enumerate(images):
                Image.fromarray(image).save(class_directory / f"{index}.png")
    torch.manual_seed(0)
    save_file(build_small_network(IMAGE_SIZE).state_dict(), directory / "weights.safetensors")
    for name, study_yaml in STUDY_YAMLS.items():
        (directory / f"{name}.yaml").write_text(TASK_YAML + study_yaml)


def run_study(cluster: IsolatedCluster, name: str, *options: str) -> int:
    """Run a study to completion, and return the number of bytes that the first node received meanwhile."""
    initial_bytes = cluster.hosts.count_received_bytes(FIRST_HOST)
    exit_status = cluster.start_driver(f"{name}.yaml", *options).wait(2 * TIMEOUT_SECONDS)
    assert exit_status == 0, cluster.read_driver_log()
    return cluster.hosts.count_received_bytes(FIRST_HOST) - initial_bytes


def check_equals_local_study(cluster: IsolatedCluster, name: str) -> None:
    # With one worker, as on the node, a search receives its scores in the same order.
    run_study(cluster, name, f"--out=local-{name}", "--workers=1")
    directories = [cluster.project_directory / name, cluster.project_directory / f"local-{name}"]
    assert set(read_run_hosts(directories[0], "result.json")) == {f"host{FIRST_HOST}"}
    actual, expected = map(read_runs, directories)
    columns = expected.columns.drop("train_seconds")
    pd.testing.assert_frame_equal(actual[columns], expected[columns], check_exact=True)
    assert expected["score"].nunique() > 1
    for run in expected["run"]:
        assert_same_outputs(*(RunDirectory(directory / "store" / "runs" / run) for directory in directories))
    print(f"The {name}'s {len(expected)} runs on host{FIRST_HOST} equal a local study's scores and outputs.")


def check_late_node_gets_runs(cluster: IsolatedCluster) -> None:
    cluster.set_slow_steps(is_enabled=True)
    driver = cluster.start_driver("late.yaml", "--out=late", ADDRESS_OPTION)
    directory = cluster.project_directory / "late"
    wait_until(lambda: read_run_hosts(directory, "result.json"), TIMEOUT_SECONDS, "no run finished")
    cluster.join_nodes(LATE_HOST)
    wait_until(
        lambda: f"host{LATE_HOST}" in read_run_hosts(directory, "result.json"),
        TIMEOUT_SECONDS,
        f"host{LATE_HOST} finished no run",
    )
    driver.terminate()
    driver.wait(TIMEOUT_SECONDS)
    print(f"host{LATE_HOST} joined a running study, and finished a run.")


def main() -> None:
    with create_isolated_cluster(2) as cluster:
        write_project(cluster.project_directory)
        driver_cache = cluster.hosts.get_disk_directory(HEAD_HOST)
        assert not cluster.hosts.run_command(FIRST_HOST, "ls", "-A", cluster.project_directory)
        assert "No such file" in cluster.hosts.run_command(FIRST_HOST, "env", "LC_ALL=C", "ls", driver_cache)
        cluster.join_nodes(HEAD_HOST, FIRST_HOST)

        first_bytes = run_study(cluster, "grid", "--out=grid", ADDRESS_OPTION)
        second_bytes = run_study(cluster, "second", "--out=second", ADDRESS_OPTION)
        print(
            f"With {IMAGE_BYTES / 1e6:.1f} MB of images, host{FIRST_HOST} received {first_bytes / 1e6:.1f} MB "
            f"in the first study and {second_bytes / 1e6:.1f} MB in the second."
        )
        assert first_bytes > IMAGE_BYTES > 4 * second_bytes  # the smaller domain is 3/7 of the images
        run_study(cluster, "search", "--out=search", ADDRESS_OPTION)
        check_equals_local_study(cluster, "grid")
        check_equals_local_study(cluster, "search")
        check_late_node_gets_runs(cluster)


if __name__ == "__main__":
    main()

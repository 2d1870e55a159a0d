"""Checks `--gpus N` against Ray's autoscaler, which starts nodes with fake GPUs in a network namespace.

It needs root. The study requests three GPUs from zero, and the autoscaler may provide two.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.cluster.hosts import DISK_MOUNT_POINT, SLOW_METHOD, SLOW_STUDY_YAML, VirtualHosts, wait_until
from benchmarks.cluster.ray_job import HEAD_HOST, HEAD_IP_ADDRESS, set_cluster_environment, start_ray_node

ADDRESS = f"{HEAD_IP_ADDRESS}:6379"
HEAD_NODE_ID = "f" * 51 + "0" * 5  # the id that the fake node provider expects
AUTOSCALING_CONFIG = {
    "cluster_name": "fake",
    "max_workers": 2,
    "upscaling_speed": 10,
    "idle_timeout_minutes": 0.25,
    "provider": {
        "type": "external",  # the type `fake_multinode` needs a defaults file that Ray's wheel does not contain
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": ADDRESS,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
    **{f"{name}_start_ray_commands": [] for name in ("head", "worker")},
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {
            "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 100 * 2**20},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 2,
        },
    },
}
# Prints the numbers of live nodes and of pending workers that an autoscaler sees in the cluster at RAY_ADDRESS.
STATE_SCRIPT = """
import os
from ray.autoscaler.v2.sdk import get_cluster_status
status = get_cluster_status(os.environ["RAY_ADDRESS"])
demands = status.resource_demands.placement_group_demand
print(len(status.active_nodes + status.idle_nodes), len(demands))
"""


def main() -> None:
    set_cluster_environment()
    with tempfile.TemporaryDirectory() as directory_name, VirtualHosts(1, Path(directory_name)) as hosts:
        hosts.isolate_host(HEAD_HOST)
        disk_directory = hosts.get_disk_directory(HEAD_HOST)
        (disk_directory / "autoscaling.yaml").write_text(json.dumps(AUTOSCALING_CONFIG))
        (disk_directory / "slow.py").write_text(SLOW_METHOD)
        (disk_directory / "slow.yaml").write_text(f"{SLOW_STUDY_YAML}steps: 30\nseeds: 4")
        head_environment = {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_NODE_ID,
        }
        os.environ |= head_environment
        head_options = ["--head", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false"]
        head_options.append(f"--node-ip-address={HEAD_IP_ADDRESS}")
        start_ray_node(hosts, HEAD_HOST, [*head_options, f"--autoscaling-config={DISK_MOUNT_POINT}/autoscaling.yaml"])
        for name in head_environment:
            del os.environ[name]

        os.environ["RAY_ADDRESS"] = ADDRESS
        command = ["study", "run", DISK_MOUNT_POINT / "slow.yaml", f"--out={DISK_MOUNT_POINT}/out", "--gpus=3"]
        driver = hosts.start_process(HEAD_HOST, command, stdout=subprocess.PIPE)
        output = status_output = ""
        for line in driver.stdout:
            print(line, end="", flush=True)
            output += line
            if line.startswith("Waiting for") and not status_output:
                print(status_output := hosts.run_command(HEAD_HOST, "study", "status", DISK_MOUNT_POINT / "out"))
        assert driver.wait() == 0
        assert "Waiting for" in status_output
        assert "on 2 GPUs" in output
        assert pd.read_csv(disk_directory / "out" / "runs.csv")["status"].tolist() == ["complete"] * 4
        wait_until(
            lambda: hosts.run_command(HEAD_HOST, sys.executable, "-c", STATE_SCRIPT).split()[-2:] == ["1", "0"],
            180,
            "the autoscaler still has GPU nodes or pending requests",
        )
        print("The autoscaler added two nodes, and removed them after the study.")


if __name__ == "__main__":
    main()

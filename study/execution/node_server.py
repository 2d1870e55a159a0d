"""`study node`: runs one node of a Ray cluster until it is stopped. The SLURM script starts one per host."""

import io
import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import psutil

from study.execution.local_ray import OBJECT_STORE_BYTES, create_scratch_directory, import_ray, measure_memory_resources
from study.execution.ray_processes import create_launcher_thread, kill_node, list_node_processes, signal_processes
from study.execution.signals import Interrupted
from trainables.errors import InputError
from trainables.storage.cache import get_cache_directory

PORTS_PER_NODE = 300  # the size of a node's port range, which starts at the head node's port
RAY_SERVICES = (
    "node-manager",
    "object-manager",
    "runtime-env-agent",
    "dashboard-agent-grpc",
    "dashboard-agent-listen",
    "metrics-export",
)
HEAD_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 25  # by default, SLURM and Kubernetes send SIGKILL 30 s after SIGTERM
GCS_TIMEOUT_SECONDS = 2
POLL_SECONDS = 0.2
MIN_PORT, MAX_PORT = 1024, 65535 - PORTS_PER_NODE
MIN_TOKEN_LENGTH = 16


def serve_node(address: str, cpus: int, gpus: int, *, head: bool, cache_directory: str | None = None) -> int:
    """Run a Ray node until a stop signal or a failure, and return the exit status.

    Args:
        address: The HOST:PORT of the head node, which this node is if `head` is set.
        cache_directory: Overrides STUDY_CACHE. Environment variables in it are expanded on this node.
    """
    host, _, port_text = address.rpartition(":")
    if not host or not port_text.isdecimal() or not MIN_PORT <= (port := int(port_text)) <= MAX_PORT:
        raise InputError(
            f"the address is {address}, but it must be the head node's HOST:PORT, "
            f"with PORT from {MIN_PORT} to {MAX_PORT}"
        )
    if len(os.environ.get("RAY_AUTH_TOKEN", "")) < MIN_TOKEN_LENGTH:
        raise InputError(
            f"RAY_AUTH_TOKEN is unset or shorter than {MIN_TOKEN_LENGTH} characters, and anyone who can connect to "
            "an unauthenticated Ray port can run code; set it to the same long secret on every node"
        )
    if cache_directory is not None:
        os.environ["STUDY_CACHE"] = _expand_variables(cache_directory)
    os.environ["STUDY_CACHE"] = str(get_cache_directory())  # absolute, because workers have another working directory
    import_ray(address)
    if not head:
        wait_for_head(host, port)
    options = _build_ray_options(host, port, cpus, gpus, head=head)
    with create_scratch_directory() as directory, _start_node([*options, f"--temp-dir={directory}"]) as node:
        try:
            print(
                f"The {'head node' if head else 'node'} {node.node_ip_address} is running, with --cpus {cpus}, "
                f"--gpus {gpus} and the cache {get_cache_directory()}.",
                flush=True,
            )
            while not (process_name := _find_exited_process(node)):
                time.sleep(POLL_SECONDS)
        except Interrupted as interruption:
            _wait_for_checkpoints(node)
            print(f"The node {node.node_ip_address} has stopped.")
            return 128 + interruption.signal_number
    print(f"The node {node.node_ip_address} has stopped, because Ray's {process_name} process exited.")
    return 1


def _expand_variables(cache_directory: str) -> str:
    if "$" in (expanded_directory := os.path.expandvars(cache_directory)) or not expanded_directory:
        raise InputError(
            f"--cache is {cache_directory!r}, which is empty or contains a variable that is unset on "
            f"{socket.gethostname()}; pass a directory on that node"
        )
    return expanded_directory


def _build_ray_options(host: str, port: int, cpus: int, gpus: int, *, head: bool) -> list[str]:
    """Return the options of `ray start`. The head node reserves memory for the driver, which usually runs on it."""
    memory, custom_resources = measure_memory_resources(cpus, gpus, has_driver=head)
    options = [f"--{service}-port={port + offset}" for offset, service in enumerate(RAY_SERVICES, 1)]
    options += [f"--min-worker-port={port + 10}", f"--max-worker-port={port + PORTS_PER_NODE - 1}"]
    options += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--resources={json.dumps(custom_resources)}"]
    options += [f"--memory={memory}", f"--object-store-memory={OBJECT_STORE_BYTES}", "--disable-usage-stats"]
    if not head:
        return [*options, f"--address={host}:{port}"]
    # Debian maps the local host name to 127.0.1.1, which other nodes cannot connect to.
    # In that case, omit the option so that Ray detects the node's address.
    if (ip_address := socket.gethostbyname(host)) == host or not ip_address.startswith("127."):
        options.append(f"--node-ip-address={ip_address}")
    options.append("--no-monitor")  # the autoscaler's monitor would listen on a port outside the node's range
    return [*options, "--head", f"--port={port}", "--include-dashboard=false"]


@contextmanager
def _start_node(options: list[str]) -> Iterator[Any]:
    """Run `ray start` in this process, and yield its `Node`. Its processes end with the context, or with this one."""
    from ray._private.node import Node
    from ray.scripts.scripts import start

    nodes, initialize_node = [], Node.__init__

    def initialize_supervised_node(node: Node, parameters: Any, **node_options: Any) -> None:
        parameters.ray_client_server_port = None  # no option disables this server, which listens on port 10001
        # `ray start --block` also sets `spawn_reaper`, but its SIGTERM handler kills the workers without notice.
        initialize_node(node, parameters, **node_options | {"spawn_reaper": True})
        nodes.append(node)

    Node.__init__ = initialize_supervised_node  # type: ignore[method-assign, assignment]
    with create_launcher_thread() as thread_pool:
        try:
            with redirect_stdout(output := io.StringIO()):  # it recommends `ray stop`, which also stops other jobs
                start_future = thread_pool.submit(start.main, options, standalone_mode=False)
                error = start_future.exception()
            if error:
                first_sentence = re.split(r"\. |\n", str(error).strip() or output.getvalue().strip())[0]
                raise InputError(
                    f"could not start a Ray node: {first_sentence}\n"
                    "Check that its ports are free, and that every node has the same RAY_AUTH_TOKEN and Ray version."
                ) from error
            yield nodes[0]
        finally:
            for node in nodes:
                kill_node(node)


def _find_exited_process(node: Any) -> str | None:
    """Return the name of a process that has exited, if the node cannot work without it."""
    return next((name for name, _ in node.dead_processes() if name in ("gcs_server", "raylet")), None)


def _wait_for_checkpoints(node: Any) -> None:
    """Make the node's runs save checkpoints, and wait until the driver has them. Only Ctrl-C ends the wait early."""
    from ray.exceptions import RayError

    for signal_number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # SLURM may send SIGTERM more than once
        signal.signal(signal_number, signal.SIG_IGN)
    processes = list_node_processes(node)
    try:
        with suppress(RayError, Interrupted):  # without the head node, no checkpoint can reach the driver
            is_finished = _begin_stop(node)
            signal_processes(processes, signal.SIGTERM)  # it is blocked in all but the workers that train
            deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
            while not (_find_exited_process(node) or is_finished()) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
    finally:
        signal_processes(processes, signal.SIGKILL)  # if the raylet has exited, `kill_node` cannot find its children


def _begin_stop(node: Any) -> Callable[[], bool]:
    """Keep new runs off the node. Return a predicate that is true when the node may stop with its raylet running."""
    from ray.core.generated.autoscaler_pb2 import DrainNodeReason  # type: ignore[attr-defined]

    def is_local(job: Any) -> bool:
        return bool(job.driver_address.node_id.hex() == node.node_id)

    def list_dependent_jobs() -> list[Any]:
        jobs = node.get_gcs_client().get_all_job_info(
            skip_submission_job_info_field=True, skip_is_running_tasks_field=True, timeout=GCS_TIMEOUT_SECONDS
        )
        return [job for job in jobs.values() if not job.is_dead and (node.is_head() or is_local(job))]

    if (jobs := list_dependent_jobs()) or node.is_head():
        # A study cannot outlive the head node or its driver's node, so the runs of all nodes must stop.
        for job in filter(is_local, jobs):
            _interrupt_driver(job)
        return lambda: not list_dependent_jobs()
    # Ray places no actor on a draining node, and its raylet exits as soon as it has none.
    deadline_milliseconds = int(1000 * (time.time() + STOP_TIMEOUT_SECONDS))
    reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
    node.get_gcs_client().drain_node(node.node_id, reason, "stop signal", deadline_milliseconds, GCS_TIMEOUT_SECONDS)
    return lambda: False


def _interrupt_driver(job: Any) -> None:
    """The command line is compared, because the driver's process ID may belong to another PID namespace."""
    with suppress(psutil.Error):
        if subprocess.list2cmdline((driver := psutil.Process(job.driver_pid)).cmdline()) == job.entrypoint:
            driver.terminate()


def wait_for_head(host: str, port: int) -> None:
    deadline = time.monotonic() + HEAD_TIMEOUT_SECONDS
    while True:
        try:
            return socket.create_connection((host, port), timeout=5).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"could not connect to a head node at {host}:{port} within {HEAD_TIMEOUT_SECONDS} s: {error}; "
                    "check the address, and that `study node --head` is running there"
                ) from error
            time.sleep(1)

"""A multi-node Ray cluster on this machine's loopback interface, with fake GPUs."""

import json
import os
import subprocess
import sys
from types import TracebackType
from typing import Any, Self

from study.execution.local_ray import create_scratch_directory, import_ray

RESPONSE_PREFIX = "response "  # distinguishes responses from Ray's output


class FakeCluster:
    """A context manager that runs the cluster in a child process, and controls it with JSON lines over pipes.

    The head node has no cores, so runs train only on nodes from `add_node`.
    """

    def __enter__(self) -> Self:
        self.process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.address, self.token, self.directory = self._read_response()
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.process.communicate()

    def add_node(self, cpus: int, gpus: int = 0, memory: int | None = None, **environment: str) -> int:
        """Start a node with `memory` bytes for runs and additional environment variables, and return its index."""
        return int(self._send_request({"num_cpus": cpus, "num_gpus": gpus, "memory": memory, "env_vars": environment}))

    def remove_node(self, node_index: int) -> None:
        """Kill the node without a graceful shutdown."""
        self._send_request(node_index)

    def _send_request(self, request: object) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._read_response()

    def _read_response(self) -> Any:
        assert self.process.stdout
        response = next(line for line in self.process.stdout if line.startswith(RESPONSE_PREFIX))
        return json.loads(response.removeprefix(RESPONSE_PREFIX))


def _write_response(response: object) -> None:
    print(RESPONSE_PREFIX + json.dumps(response), flush=True)


def serve_requests() -> None:
    """Run the cluster until stdin closes. A request is the index of a node to remove, or the options of a new one."""
    import_ray(None)
    from ray.cluster_utils import Cluster

    with create_scratch_directory() as directory:
        os.environ["RAY_TMPDIR"] = str(directory)
        cluster = Cluster()
        nodes: list[Any] = []
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False)
            _write_response([cluster.address, os.environ["RAY_AUTH_TOKEN"], str(directory)])
            for request in map(json.loads, sys.stdin):
                if isinstance(request, int):
                    cluster.remove_node(nodes[request], allow_graceful=False)
                else:
                    nodes.append(cluster.add_node(**request))
                _write_response(len(nodes) - 1)
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    serve_requests()

"""Virtual hosts on one machine: network namespaces on a private bridge with no external route.

This needs root and iproute2.
"""

import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from trainables.storage.run_progress import LOCATION_KEY

# This method sleeps in every step, so that many hosts can train at once on a machine with few cores.
SLOW_METHOD = """
import time
from trainables.methods.dance import Dance

class Slow(Dance):
    def after_step(self, batch):
        super().after_step(batch)
        time.sleep(0.1)
"""
SLOW_STUDY_YAML = "source: fonts\ntarget: handwriting\nbackbone: small\nbatch_size: 8\nmethod: slow.py:Slow\n"
# The path of every isolated host's private disk. It is short, because Ray's socket paths are limited to 107 bytes.
DISK_MOUNT_POINT = Path("/media")


def wait_until(predicate: Callable[[], object], timeout_seconds: float, error_message: str) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(error_message)
        time.sleep(0.5)


def read_run_hosts(output_directory: Path, file_name: str) -> list[str]:
    """Return the host recorded in each run's `result.json` or `progress.json`."""
    contents = [path.read_text() for path in output_directory.glob(f"store/runs/*/{file_name}")]
    return [json.loads(content)[LOCATION_KEY] for content in contents if content]


class VirtualHosts:
    """A context manager for hosts numbered from 1. Host N is named hostN, and has the address 10.77.0.N.

    A host uses this machine's file system, except as `isolate_host` specifies. Namespace 0 contains the bridge.
    """

    def __init__(self, host_count: int, directory: Path) -> None:
        self._hosts, self._hosts_file = range(1, host_count + 1), directory / "hosts"
        self._disks_directory = directory / "disks"
        self._isolation_commands: dict[int, list[str]] = {}
        entries = [f"10.77.0.{host} host{host}\n" for host in self._hosts]
        self._hosts_file.write_text("".join(["127.0.0.1 localhost\n", *entries]))

    def __enter__(self) -> Self:
        bridge_namespace = self._get_namespace(0)
        ip_commands = [
            f"netns add {bridge_namespace}",
            f"-n {bridge_namespace} link add br0 type bridge",
            f"-n {bridge_namespace} link set br0 up",
        ]
        for host in self._hosts:
            namespace = self._get_namespace(host)
            ip_commands += [
                f"netns add {namespace}",
                f"-n {bridge_namespace} link add port{host} type veth peer name eth0 netns {namespace}",
                f"-n {bridge_namespace} link set port{host} master br0 up",
                f"-n {namespace} addr add 10.77.0.{host}/24 dev eth0",
                f"-n {namespace} link set eth0 up",
                f"-n {namespace} link set lo up",
            ]
        for ip_command in ip_commands:
            subprocess.run(["ip", *ip_command.split()], check=True)
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for host in (*self._hosts, 0):
            self.kill_processes(host)
            subprocess.run(["ip", "netns", "delete", self._get_namespace(host)])
            if self.get_disk_directory(host).is_mount():
                subprocess.run(["umount", "--lazy", self.get_disk_directory(host)])

    def isolate_host(self, host: int, hidden_directories: Sequence[Path] = (), disk_bytes: int | None = None) -> None:
        """Give `host` a private disk, and make `hidden_directories` empty and read-only for its future processes.

        The disk persists across the host's processes, and contains their home, temporary and cache directories.
        With `disk_bytes`, it is a tmpfs of that size. No isolated host sees another's disk.
        """
        disk_directory = self.get_disk_directory(host)
        disk_directory.mkdir(parents=True)
        if disk_bytes is not None:
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_bytes}", "none", disk_directory], check=True)
        (disk_directory / "tmp").mkdir()
        hidden_paths = [shlex.quote(str(path)) for path in (self._disks_directory, *hidden_directories)]
        self._isolation_commands[host] = [
            f"mount --bind {shlex.quote(str(disk_directory))} {DISK_MOUNT_POINT}",
            *(f"{{ [ ! -d {path} ] || mount -t tmpfs -o ro none {path}; }}" for path in hidden_paths),
            f"export HOME={DISK_MOUNT_POINT} STUDY_CACHE={DISK_MOUNT_POINT}/cache",
            f"export TMPDIR={DISK_MOUNT_POINT}/tmp RAY_TMPDIR={DISK_MOUNT_POINT}/tmp",
        ]

    def get_disk_directory(self, host: int) -> Path:
        """Return the path at which the calling process sees the private disk of an isolated host."""
        return self._disks_directory / f"host{host}"

    def start_process(self, host: int, command: Sequence[object], **popen_options: Any) -> Any:
        shell_commands = [
            f"hostname host{host}",
            f"mount --bind {shlex.quote(str(self._hosts_file))} /etc/hosts",
            *self._isolation_commands.get(host, []),
            'exec "$@"',
        ]
        prefix = ["ip", "netns", "exec", self._get_namespace(host), "unshare", "--uts"]
        shell = ["sh", "-c", " && ".join(shell_commands), "sh"]
        return subprocess.Popen([*prefix, *shell, *map(str, command)], text=True, **popen_options)

    def run_command(self, host: int, *command: object) -> str:
        """Run a command on `host`, and return its combined stdout and stderr."""
        process = self.start_process(host, command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return str(process.communicate()[0])

    def cut_link(self, host: int) -> None:
        """Drop all packets to and from `host`. Its processes continue, and receive no connection reset."""
        self._run_bridge_command("link", "set", f"port{host}", "nomaster")

    def restore_link(self, host: int) -> None:
        self._run_bridge_command("link", "set", f"port{host}", "master", "br0")

    def count_received_bytes(self, host: int) -> int:
        """Return the number of bytes that `host` has received from the other hosts, including packet headers."""
        [port] = json.loads(self._run_bridge_command("-json", "-statistics", "link", "show", f"port{host}"))
        return int(port["stats64"]["tx"]["bytes"])

    def list_process_ids(self, host: int) -> list[int]:
        return [int(pid) for pid in subprocess.check_output(["ip", "netns", "pids", self._get_namespace(host)]).split()]

    def kill_processes(self, host: int) -> None:
        for pid in self.list_process_ids(host):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _run_bridge_command(self, *arguments: str) -> str:
        return subprocess.check_output(["ip", "-n", self._get_namespace(0), *arguments], text=True)

    def _get_namespace(self, host: int) -> str:
        return f"uda-{os.getpid()}-{host}"

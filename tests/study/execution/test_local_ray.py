"""A local Ray instance listens only on loopback, and contacts no external address."""

import ipaddress
import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from tests.studies import STUDY_EXECUTABLE, write_study
from trainables.runtime.process import count_usable_cores


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_study_opens_only_loopback_sockets_and_reuses_prestarted_workers(tmp_path):
    listening_ports, addresses, commands, worker_ids = set(), set(), set(), set()
    path = write_study(tmp_path, seeds=2)
    with subprocess.Popen([STUDY_EXECUTABLE, "run", path, "--out", tmp_path / "out"]) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(driver.pid)
                for process in (root, *root.children(recursive=True)):
                    commands.add(command := " ".join(process.cmdline()[:3]))
                    if re.match(r"ray::(?!\w+Agent)", command):
                        worker_ids.add(process.pid)
                    for socket in process.net_connections("inet"):
                        addresses |= {endpoint.ip for endpoint in (socket.laddr, socket.raddr) if endpoint}
                        if socket.status == "LISTEN":
                            listening_ports.add(socket.laddr.port)
            time.sleep(0.2)
    assert driver.returncode == 0
    assert len(listening_ports) >= 3
    assert all(map(is_loopback, addresses)), addresses
    assert not [line for line in commands if line.endswith("dashboard.py")]
    assert 0 < len(worker_ids) <= count_usable_cores()


@pytest.mark.full
def test_study_makes_no_system_call_to_external_address(tmp_path):
    log = tmp_path / "calls"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", log, "-e", "trace=bind,connect,sendto,sendmmsg", "-s", "0"]
    path = write_study(tmp_path, seeds=1)
    subprocess.run([*strace, STUDY_EXECUTABLE, "run", path, "--out", tmp_path / "out"], check=True)
    calls = [line for line in log.read_text().splitlines() if "sa_family=AF_INET" in line]
    addresses = {re.search(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', line)[1] for line in calls}
    assert len(calls) > 10
    assert all(map(is_loopback, addresses)), addresses
    assert not [line for line in calls if "htons(53)" in line]  # no DNS query


def test_ray_is_not_started_if_imported_before_environment_is_set():
    script = "import ray\nfrom study.execution.local_ray import start_local_ray\nstart_local_ray(1, 0).__enter__()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "cannot be started safely" in result.stderr


def test_preloaded_modules_do_not_query_cuda():
    script = (
        "import importlib, os, torch\n"
        "from study.execution.local_ray import GPU_PRELOADED_MODULES, import_ray\n"
        "import_ray(None)\n"
        "torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(3)\n"
        "for name in GPU_PRELOADED_MODULES: importlib.import_module(name)\n"
        "print('imported', flush=True)\n"
        "torch.cuda.is_available()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected_status = 3 if torch.backends.cuda.is_built() else 0
    assert (result.stdout, result.returncode) == ("imported\n", expected_status), result.stderr

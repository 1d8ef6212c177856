"""A two-node Ray cluster that talks to nothing but loopback.

Ray's defaults are unfit for that. It picks the machine's outward address by opening a socket towards
8.8.8.8, and binds every interface. Its API server starts even with the dashboard off, and asks three clouds'
metadata services where it is even with usage reporting off. Where it sees a TPU it asks Google's too.
No setting covers the API server, so the nodes are started here, in a process of their own, without it.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

import psutil

# For the nodes and for every driver.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: use loopback as the node's address
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # given here, so that none is read from or left in the home folder
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",  # these two keep Ray Data from asking port 9090 for Prometheus
    "RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "no_proxy": "127.0.0.1,localhost",
    "no_grpc_proxy": "127.0.0.1,localhost",
}


class Cluster(NamedTuple):
    address: str
    launcher: psutil.Process

    def processes(self):
        return self.launcher.children(recursive=True)


@contextmanager
def local_cluster():
    folder = tempfile.mkdtemp(prefix="ray")  # short, because it holds Unix sockets
    command = [sys.executable, "-m", __name__, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen(command, env=os.environ | ENVIRONMENT, **pipes) as launcher:
        try:
            address = next((line.strip() for line in launcher.stdout if line.startswith("127.0.0.1:")), None)
            assert address, "Ray did not start"
            yield Cluster(address, launcher)
        finally:
            started = launcher.children(recursive=True)
            launcher.stdin.close()
            for process in psutil.wait_procs([launcher, *started], timeout=5)[1]:
                process.kill()
            shutil.rmtree(folder, ignore_errors=True)


def _run_nodes(folder):
    from ray._private import accelerators
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # Should Ray rename either, stop here rather than start with its defaults.
    assert Node.start_api_server and accelerators.get_all_accelerator_resource_names
    Node.start_api_server = lambda *_, **__: None
    accelerators.get_all_accelerator_resource_names = set
    settings = {
        "node_ip_address": "127.0.0.1",
        "num_cpus": 1,
        "num_gpus": 0,
        "object_store_memory": 100 << 20,
        "temp_dir": folder,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "dashboard_agent_listen_port": 0,
        "node_manager_port": 0,
        "min_worker_port": 0,
        "max_worker_port": 0,
    }
    head = Node(RayParams(**settings, _system_config={"enable_metrics_collection": False}), head=True)
    second = Node(RayParams(**settings, gcs_address=head.gcs_address), head=False)
    print(head.gcs_address, flush=True)
    sys.stdin.read()
    for node in (second, head):
        node.kill_all_processes(check_alive=False, allow_graceful=False)


if __name__ == "__main__":
    _run_nodes(sys.argv[1])

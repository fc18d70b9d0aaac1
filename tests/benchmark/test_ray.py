"""A Ray cluster of two nodes. Each node, and the driver, is in a network namespace with no route out."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import processes
import pytest
from processes import Script, own_problem, verdicts, wait_until

from helpers import cli_json

HEAD, OTHER = "10.77.0.1", "10.77.0.2"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def remove(namespace):
    while pids := ip("netns", "pids", namespace).split():
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", namespace)


@pytest.fixture
def namespaces():
    names = [f"rvbench-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(remove, name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2 and the right to make network namespaces")
        for name, address in zip(names, (HEAD, OTHER), strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
            assert "default" not in ip("-n", name, "route")
        yield names


@pytest.fixture
def ray_folder():
    folder = tempfile.mkdtemp(prefix="ray")  # short, because Ray puts sockets in it
    yield folder
    shutil.rmtree(folder)


def test_two_nodes_that_cannot_see_the_drivers_files(ray_folder, namespaces, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    script, driver_only = Script(tmp_path / "script", monkeypatch), tmp_path / "driver"
    data, model = own_problem(driver_only)
    shutil.copy(processes.__file__, driver_only)  # the plug-in attack
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # at Ray's default of 15, a busy machine starves the workers
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", uuid.uuid4().hex)  # of this cluster alone
    monkeypatch.setenv("RVBENCH_CACHE", str(driver_only / "cache"))

    head = ["--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={ray_folder}", "--port=6379"]
    for node, (address, role) in enumerate([(HEAD, head), (OTHER, [f"--address={HEAD}:6379"])]):
        hiding = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', driver_only]  # `netns exec` has its own mounts
        hiding += [
            *hiding[:3],
            ray_folder,
        ] * node  # as on another machine; older Ray would read the head's address there
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", *role, f"--node-ip-address={address}"]
        start += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000"]
        with (tmp_path / "ray.log").open("a") as log:
            environment = os.environ | {"NODE": str(node), "RVBENCH_CACHE": str(tmp_path / f"cache-{node}")}
            command = ["ip", "netns", "exec", namespaces[node], *hiding, *start]
            done = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=300)
        assert done.returncode == 0, (tmp_path / "ray.log").read_text()

    run = ["run", *data, "--model", model, "--defense", "standard", "--set", "epochs=1"]
    run += ["--attack", "scripted", "--eps", "0.02,0.04"]
    script.order("hang-1", "die-3")  # while one node hangs, the other must work, and its worker dies
    command = ["ip", "netns", "exec", namespaces[0], sys.executable, driver_only / "processes.py", *run]
    command += ["--ray-address", f"{HEAD}:6379", "--results", driver_only / "results", "--json"]
    with (tmp_path / "driver.log").open("w") as log:
        driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
    wait_until(lambda: len(script.shards()) > 3 or driver.poll() is not None)
    (script.folder / "hang-1").unlink()
    output, _ = driver.communicate(timeout=600)
    assert driver.returncode == 0, (tmp_path / "driver.log").read_text()
    assert len(json.loads(output)) == 4

    shards = script.shards()
    assert {node for _, _, node in shards} == {"0", "1"}
    (trained_on_a_node,) = tmp_path.glob("cache-?/weights/*.safetensors")
    assert (driver_only / "cache" / "weights" / trained_on_a_node.name).read_bytes() == trained_on_a_node.read_bytes()

    script.order()
    monkeypatch.setenv("RVBENCH_CACHE", "fresh-cache")
    cli_json(*run)
    assert len(shards) == len(script.shards()) + 1  # the one that died was repeated
    assert verdicts(driver_only / "results") == verdicts(Path("results"))

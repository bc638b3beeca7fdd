"""Follows the first tutorial on a cluster with real kubelets, giving each of its commands to a shell."""

import json
import os
import re
import sys
from pathlib import Path

import yaml

from testbed.controlplane import CHART, NAMESPACE, RELEASE
from testbed.gpu.failures import TENANTS, wait_on_pods
from testbed.process import Process, free_ports
from testbed.shell import run, wait_for
from tests.manual.pages import DOCS, blocks, saved_files

PAGE = DOCS / "getting-started/first-partition.md"
# These reach a package index and a registry. tests/packaging and `testbed rehearse-release` run them.
ELSEWHERE = ("python3 -m venv", "pip install", "make release")
# These would wait long for a pod that has crashed. Once they have ended, they are typed again for the result.
WAITS_FOR_TENANTS = ("kubectl wait", "kubectl rollout status")


def commands():
    """A line that starts with a space continues the one before."""
    lines = re.split(r"\n(?=\S)", "".join(blocks(PAGE, "sh")).strip())
    return [line for line in lines if not line.startswith(ELSEWHERE)]


def follow(cluster, folder, server, timeout=600):
    """Returns what each command printed. `server` is merged over each container that is to run vLLM."""
    if cluster.get("deployments", "floorplan-operator", NAMESPACE):
        cluster.helm("uninstall", RELEASE)
    wait_for(lambda: not cluster.items("pods", NAMESPACE), "an earlier installation to go")
    if cluster.serves("gputopologies"):
        cluster.kubectl("delete", "gputopology", "--all")
    cluster.kubectl("label", "nodes", "--all", "floorplan.dev/enabled-")
    for file, text in saved_files(PAGE).items():
        bodies = list(yaml.safe_load_all(text))
        for body in bodies:
            for container in body["spec"].get("template", {}).get("spec", {}).get("containers", []):
                container.update(server(container))
        (folder / file).write_text(yaml.safe_dump_all(bodies))
    (folder / "values.json").write_text(json.dumps(cluster.values))
    (port,) = free_ports(1)
    instead = {
        "oci://registry.example.com/ml/charts/floorplan": f"{CHART} -f {folder / 'values.json'}",
        " NODE ": " node1 ",
        "service/hello 8000": f"service/hello {port}:8000",
        "localhost:8000": f"localhost:{port}",
        "=20m": "=5m",
    }
    env = {
        **cluster.env,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{cluster.env['PATH']}",
        "no_proxy": "*",
    }
    printed, left_running = {}, []
    try:
        for command in commands():
            typed = command
            for old, new in instead.items():
                typed = typed.replace(old, new)
            if awaited := "Healthy" if "--watch" in command else "Forwarding" * ("port-forward" in command):
                left_running.append(process := Process(["sh", "-c", f"exec {typed}"], folder / awaited, env))
                wait_for(lambda: awaited in process.log(), f"`{command}` to print {awaited}", timeout=240)
                printed[command] = process.log()
            elif command.startswith(WAITS_FOR_TENANTS):
                left_running.append(Process(["sh", "-c", f"exec {typed}"], folder / "waited", env))
                wait_on_pods(cluster, TENANTS, lambda: not left_running[-1].running, f"`{command}`", timeout)
                printed[command] = run("sh", "-c", typed, env=env, timeout=60)
            else:
                printed[command] = run("sh", "-c", typed, env=env, cwd=folder, timeout=timeout)
    finally:
        for process in left_running:
            process.kill()
        cluster.kubectl("label", "nodes", "--all", "--overwrite", "floorplan.dev/enabled=true")
    return printed


def output(printed, start):
    (text,) = (text for command, text in printed.items() if command.startswith(start))
    return text


def answer(printed):
    return json.loads(output(printed, "curl"))["choices"][0]["message"]["content"]


def tenants_drawn(printed):
    """The workload and the number of SMs of each tenant in the drawing."""
    return sorted(
        re.findall(r"(?m)^  [A-Z]  default/([a-z]+)-\S+ +(\d+) SMs", output(printed, "floorplan show"))
    )

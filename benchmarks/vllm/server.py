"""One unmodified vLLM server, as a process of this host."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx

from testbed.process import Process, free_ports
from testbed.tools import chat_model

# What the `vllm serve` command runs.
SERVE = ["-m", "vllm.entrypoints.cli.main", "serve"]
MODEL_NAME = "model"

_START_S = 600
_STOP_S = 30


def three_billion() -> list[str]:
    """The arguments for a model of Llama-3.2-3B's shapes, with random weights and a context of 4,096."""
    shapes = Path(__file__).with_name("llama-3b-shapes")
    return [str(shapes), "--load-format=dummy", f"--tokenizer={chat_model()}"]


def is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


class Server:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], log: Path, prefix: Sequence[str] = ()
    ) -> None:
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        address = ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={MODEL_NAME}"]
        self.process = Process([*prefix, sys.executable, *SERVE, *arguments, *address], log, environment)

    def started(self) -> bool:
        """Waits until it answers or has given up."""
        deadline = time.monotonic() + _START_S
        while self.process.running and time.monotonic() < deadline:
            if is_up(self.url):
                return True
            time.sleep(0.5)
        return False

    def ask_to_stop(self) -> None:
        if self.process.running:
            os.kill(self.process.pid, signal.SIGTERM)

    def close(self) -> None:
        """Call after `ask_to_stop`. Killing a busy MPS client can harm the others, so that comes last."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_S)
        self.process.kill()

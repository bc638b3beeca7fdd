"""Keeps the GPU busy with checked products. Each input line gets: right ones, wrong ones, PID."""

import os
import select
import signal
import sys

import torch

# A shell starts its background jobs with SIGINT ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
a, b = torch.randint(-1, 2, (2, 2048, 2048), device="cuda").half()
expected = (a.float() @ b.float()).half()
counts = {True: 0, False: 0}
print("> ready", flush=True)
while True:
    asked = select.select([sys.stdin], [], [], 0)[0]
    counts[all([torch.equal(a @ b, expected) for _ in range(2)])] += 1  # noqa: C419
    if asked:
        if not sys.stdin.readline():
            break
        print(">", counts[True], counts[False], os.getpid(), flush=True)

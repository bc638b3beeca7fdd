"""The ways of sharing a GPU among four servers: each one's variables, and the words before its command."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from floorplan_node.mps import PIPE_VARIABLE

_PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_LOW_PRIORITY = ("CUDA_MPS_CLIENT_PRIORITY", "1")


@dataclass(frozen=True)
class Launch:
    variables: tuple[tuple[str, str], ...] = ()
    prefix: tuple[str, ...] = ()


def _partition(*options: str) -> Launch:
    quarter = ("--sms=32", "--cluster-size=2", "--memory=16Gi", "--gpu=0")
    return Launch(prefix=(sys.executable, "-m", "floorplan_cli", "run", *quarter, *options, "--"))


def _borrower(lend: str, priority: int = 0) -> Launch:
    return _partition("--max-sms=all", f"--lend={lend}", f"--priority={priority}")


def modes(
    batch_percentages: Sequence[int], chat_lends: str = "Never", others_lend: str = "ForBursts"
) -> dict[str, list[Launch]]:
    """In an order that puts each mode of borrowers in one wave with its nearest peers."""
    plain = Launch()
    return {
        "Floorplan, chat first": [_borrower(chat_lends, priority=1), *[_borrower(others_lend)] * 3],
        "MPS priority": [plain, *[Launch((_LOW_PRIORITY,))] * 3],
        **{
            f"Priority and {percentage}%": [
                plain,
                *[Launch((_LOW_PRIORITY, (_PERCENTAGE, str(percentage))))] * 3,
            ]
            for percentage in batch_percentages
        },
        "MPS": [plain] * 4,
        "Floorplan, equals": [_borrower(others_lend)] * 4,
        "Floorplan, fixed": [_partition()] * 4,
        "MPS 25%": [Launch(((_PERCENTAGE, "25"),))] * 4,
        "Time-slicing": [Launch(((PIPE_VARIABLE, f"{os.devnull}/none"),))] * 4,
    }


def servers_of(wave: dict[str, list[Launch]]) -> set[tuple[int, Launch]]:
    return {server for launches in wave.values() for server in enumerate(launches)}


def _fits(wave: dict[str, list[Launch]], room: int) -> bool:
    """A mode of partitions reserves the whole GPU's SMs, so a wave has one at most."""
    return len(servers_of(wave)) <= room and sum(bool(launches[0].prefix) for launches in wave.values()) <= 1


def waves(all_modes: dict[str, list[Launch]], room: int) -> list[dict[str, list[Launch]]]:
    """Runs of modes that need at most `room` servers together."""
    found: list[dict[str, list[Launch]]] = []
    for mode, launches in all_modes.items():
        if not found or not _fits(found[-1] | {mode: launches}, room):
            found.append({})
        found[-1][mode] = launches
    return found

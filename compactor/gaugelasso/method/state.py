"""Where a run stands, as it is reported and as a checkpoint stores it."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["learn", "pressure", "recover", "done"]


@dataclass(frozen=True, kw_only=True)
class Progress:
    step: int
    steps: int
    phase: Phase
    loss: float
    """The mean training loss since the last inspection."""
    fma: float
    rho: float
    seconds: float
    """Wall time since the last inspection."""


@dataclass(kw_only=True)
class State:
    start_fma: float
    embedding_rms: float
    step: int = 0
    phase: Phase = "learn"
    recovery_start: int = 0
    forced_fma: float = 0.0
    """What was still alive, and had to be cut by rank, when pressure ended."""
    refused_cuts: int = 0
    layers_dropped: list[int] = field(default_factory=list)
    prices: list[float] = field(default_factory=list)
    """With a speed-up target, the time that each kind of work takes here."""
    budget: float = 0.0
    """What the model may cost in the end: in FMA, or at those prices."""
    first_cost: float = 0.0
    """What it cost, in the same unit, when pressure began."""
    planned_fma: float = 0.0
    history: list[Progress] = field(default_factory=list)

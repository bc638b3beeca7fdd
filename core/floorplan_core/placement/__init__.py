"""Which SMs of which GPU a replica gets. Pure and deterministic: no I/O, clock or randomness.

`carve` decides within one GPU and `Fleet` across many. docs/design/concepts.md states the rules.
"""

from floorplan_core.placement.capacity import carve, offered_memory, with_priority
from floorplan_core.placement.fleet import Fleet, Placement, Preemption
from floorplan_core.placement.limits import beyond_every_gpu
from floorplan_core.placement.moves import Move, make_room
from floorplan_core.placement.resizing import resize
from floorplan_core.placement.shortfall import Reason, Shortfall

__all__ = [
    "Fleet",
    "Move",
    "Placement",
    "Preemption",
    "Reason",
    "Shortfall",
    "beyond_every_gpu",
    "carve",
    "make_room",
    "offered_memory",
    "resize",
    "with_priority",
]

"""Plays the node and the neighbours of one borrower, by writing its slot."""

import time
from dataclasses import replace

from floorplan.activity import ACTIVITY_FILE, reset_activity
from floorplan.assignment import read_assignment, write_assignment
from floorplan.loans import write_loans

# Longer than the library keeps what it has read.
REREAD_S = 0.01


class Lending:
    def __init__(self, slot):
        self.slot, self.assignment = slot, read_assignment(slot)
        self.own = list(self.assignment.groups)
        self.others = [group for group in range(self.assignment.split_groups) if group not in self.own]
        self.lenders = []

    def lend(self, standing=(), when_idle=(), bursts=()):
        """`when_idle` has the groups of each lender. They start idle."""
        self.lenders = [self.slot / f"neighbour{number}" for number in range(len(when_idle))]
        for lender in self.lenders:
            lender.mkdir(exist_ok=True)
            reset_activity(lender)
        groups = {*standing, *(group for groups in when_idle for group in groups)}
        lenders = dict(zip(self.lenders, when_idle, strict=True))
        write_loans(self.slot, self.assignment.owner, sorted(groups), lenders, bursts)
        time.sleep(REREAD_S)

    def set_busy(self, *busy, pause=REREAD_S):
        for number, lender in enumerate(self.lenders):
            with (lender / ACTIVITY_FILE).open("r+b") as file:
                file.seek(8)
                file.write((b"\xff" if number in busy else b"\0") * 8)
        time.sleep(pause)

    def resize(self, groups):
        each = len(self.assignment.sms) // len(self.assignment.groups)
        sms = tuple(range(each * len(groups)))
        write_assignment(self.slot, replace(self.assignment, groups=tuple(groups), sms=sms))
        time.sleep(REREAD_S)

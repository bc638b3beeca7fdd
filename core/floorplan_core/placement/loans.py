"""Which SMs beyond its own each borrower of one GPU may run on."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from floorplan_core.api.topology import Share, TopologySpec
from floorplan_core.placement.layout import Group, layout_of, mask_of


class Tenant(NamedTuple):
    name: str
    share: Share


class Loan(NamedTuple):
    groups: tuple[int, ...]
    """Indices into the borrower's split. Its own groups are not among them."""
    lenders: dict[str, tuple[int, ...]]
    """For each tenant that lends less while it is busy, those of `groups` that touch its SMs."""
    bursts: tuple[int, ...]
    """Those of the lenders' groups that a burst may use while they are busy."""


class _Offer(NamedTuple):
    group: Group
    held: bool
    lenders: frozenset[str]
    """Those that lend less while they are busy."""
    only_idle: bool
    """One of them lends nothing then."""


def plan_loans(gpu: TopologySpec, tenants: Sequence[Tenant], withheld: Iterable[int] = ()) -> dict[str, Loan]:
    """A loan for each tenant that borrows. Nobody is lent the SMs in `withheld`.

    Give the tenants oldest first: each avoids what those before it borrow, so that a newcomer changes the
    others' loans only by the SMs that it takes.
    """
    layout = layout_of(gpu)
    masks = {tenant.name: mask_of(tenant.share.sms) for tenant in tenants}
    held, only_idle, closed = 0, 0, mask_of(withheld)
    for name, share in tenants:
        held |= masks[name]
        if share.lend in (None, "Never"):
            closed |= masks[name]
        elif share.lend == "WhenIdle":
            only_idle |= masks[name]
    watched = [name for name, share in tenants if share.lend in ("WhenIdle", "ForBursts")]
    borrowers_on: Counter[int] = Counter()
    loans = {}
    for name, share in tenants:
        if share.borrowing is None:
            continue
        groups = layout.groups(share.split)
        own = [group for group in groups if group.mask & masks[name]]
        offers = [
            _Offer(
                group,
                bool(group.mask & held),
                frozenset(lender for lender in watched if group.mask & masks[lender]),
                bool(group.mask & only_idle),
            )
            for group in groups
            if not group.mask & (closed | masks[name])
            and (not share.affinity or (group.one_sided and any(group.side == mine.side for mine in own)))
        ]
        count = (share.borrowing.max_sms - len(share.sms)) // len(own[0].sms) if own else 0
        picked = sorted(offers if count >= len(offers) else _pick(name, offers, count, own, borrowers_on))
        borrowers_on.update(sm for offer in picked for sm in offer.group.sms)
        touched = {n: tuple(offer.group.number for offer in picked if n in offer.lenders) for n in watched}
        loans[name] = Loan(
            tuple(offer.group.number for offer in picked),
            {lender: numbers for lender, numbers in touched.items() if numbers},
            tuple(offer.group.number for offer in picked if offer.lenders and not offer.only_idle),
        )
    return loans


def _pick(
    name: str, offers: Sequence[_Offer], count: int, own: Sequence[Group], borrowers_on: Counter[int]
) -> list[_Offer]:
    """The best `count` offers: the least likely to be taken back, then balanced, then the least crowded."""
    sides = Counter(group.side for group in own)
    lenders: set[str] = set()

    def taste(offer: _Offer) -> tuple[int, int, int]:
        # Each borrower has an order of its own, so it keeps its SMs when an older one leaves.
        group = offer.group
        order = zlib.crc32(f"{name} {group.parent}".encode())
        return sum(borrowers_on[sm] for sm in group.sms), order, group.number

    def rank(offer: _Offer) -> tuple[bool, bool, int, int, int]:
        new = offer.lenders - lenders
        return offer.held, offer.only_idle, len(offer.lenders), len(new), sides[offer.group.side]

    left, picked = sorted(offers, key=taste), []
    for _ in range(count):
        best = min(left, key=rank)
        left.remove(best)
        picked.append(best)
        sides[best.group.side] += 1
        lenders |= best.lenders
    return picked

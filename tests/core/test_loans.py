"""Which SMs each borrower of a GPU is lent."""

from collections import Counter

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from floorplan_core.placement import Shortfall, carve
from floorplan_core.placement.loans import Tenant, plan_loans
from tests.core.builders import H100, ask, carve_all, layouts

SIDE = H100.sides()


def tenants_of(*partitions):
    return [Tenant(f"t{n}", share) for n, share in enumerate(carve_all(H100, *partitions))]


def borrowed(tenants, number):
    tenant = tenants[number]
    split = getattr(H100.splits, tenant.share.split)
    return {sm for group in plan_loans(H100, tenants)[tenant.name].groups for sm in split[group]}


@st.composite
def requests(draw):
    sms = draw(st.integers(1, 40))
    return ask(
        sms,
        draw(st.sampled_from([2, 8])),
        max_sms=draw(st.sampled_from([None, "all", sms, sms + 8, sms + 30])),
        lend=draw(st.sampled_from([None, "WhenIdle", "ForBursts", "Always"])),
        affinity=draw(st.sampled_from(["Spread", "Spread", "OneSide"])),
    )


@seed(16)
@settings(max_examples=150, deadline=None)
@given(layouts, st.lists(requests(), max_size=7), st.sets(st.integers(0, 60), max_size=3))
def test_a_borrower_gets_all_that_it_may_have_and_nothing_else(gpu, partitions, withheld):
    tenants = []
    for n, partition in enumerate(partitions):
        share = carve(gpu, [tenant.share for tenant in tenants], partition)
        if not isinstance(share, Shortfall):
            tenants.append(Tenant(f"t{n}", share))
    loans = plan_loans(gpu, tenants, withheld)
    assert loans.keys() == {name for name, share in tenants if share.borrowing}
    holder = {sm: tenant for tenant in tenants for sm in tenant.share.sms}
    side = gpu.sides()
    for name, share in tenants:
        if name not in loans:
            continue
        split = getattr(gpu.splits, share.split)
        cost = {
            number: max({None: 0, "Always": 1, "ForBursts": 2, "WhenIdle": 3}[lend] for lend in lends)
            for number, sms in enumerate(split)
            for lends in [[holder[sm].share.lend if sm in holder else None for sm in sms]]
            if number not in share.groups
            and not withheld & set(sms)
            and all(holder[sm].share.lend for sm in sms if sm in holder)
            and (not share.affinity or {side[sm] for sm in sms} == {side[share.sms[0]]})
        }
        groups, lenders, bursts = loans[name]
        assert set(bursts) == {group for group in groups if cost[group] == 2}
        assert set(groups) <= cost.keys()
        assert len(set(groups)) == min(len(cost), (share.borrowing.max_sms - len(share.sms)) // len(split[0]))
        assert all(cost[taken] <= cost[left] for taken in groups for left in cost.keys() - set(groups))
        assert {(lender, group) for lender, touched in lenders.items() for group in touched} == {
            (holder[sm].name, group)
            for group in groups
            for sm in split[group]
            if sm in holder and holder[sm].share.lend in ("WhenIdle", "ForBursts")
        }


@pytest.mark.parametrize("cluster_size", [2, 8])
def test_capped_borrowers_are_balanced_and_keep_apart(cluster_size):
    tenants = tenants_of(*[ask(16, cluster_size, max_sms=48)] * 2)
    first, second = borrowed(tenants, 0), borrowed(tenants, 1)
    assert not first & second
    assert Counter(SIDE[sm] for sm in first | set(tenants[0].share.sms)) == {0: 24, 1: 24}


def test_a_borrower_depends_on_one_lender_where_one_is_enough():
    tenants = tenants_of(ask(24, max_sms=56), *[ask(32, lend="WhenIdle")] * 3)
    assert [len(groups) for groups in plan_loans(H100, tenants)["t0"].lenders.values()] == [4]


def test_a_newcomer_changes_a_loan_only_by_the_sms_that_it_takes():
    tenants = tenants_of(ask(16, max_sms=48), ask(16, max_sms="all"))
    before, after = borrowed(tenants[:1], 0), borrowed(tenants, 0)
    assert (len(after), before - after) == (32, before & set(tenants[1].share.sms))

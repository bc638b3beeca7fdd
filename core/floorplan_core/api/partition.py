"""What a pod asks for: a part of one GPU, or whole GPUs."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from floorplan_core.api.model import Model
from floorplan_core.api.quantity import LEAST_BYTES, MOST_BYTES, QUANTITY_PATTERN, parse_bytes
from floorplan_core.api.topology import MAX_GPUS_PER_POD, MAX_SMS, Lend, Profile

_SMS_RULE = f"should be a whole number from 1 to {MAX_SMS}, or `all`"
_GPUS_RULE = "gpus takes whole GPUs, so leave sms and memory out"
_MAX_SMS_RULE = "should be at least sms, or `all`"
_NO_NEIGHBOURS = "a whole GPU has no neighbours to borrow from or lend to, so leave this out"


def _check_sms(value: object) -> object:
    if value == "all" or (type(value) is int and 1 <= value <= MAX_SMS):
        return value
    raise ValueError(f"{_SMS_RULE}, not {value!r:.40}")


def _check_memory(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"should be an amount such as 16Gi, or `all`, not {value!r:.40}")
    if value != "all":
        parse_bytes(value)
    return value


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return value


def int_or_string(least: int, most: int, text_rule: str, message: str) -> WithJsonSchema:
    rule = f"type(self) == int ? (self >= {least} && self <= {most}) : ({text_rule})"
    return WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "maxLength": 32,
            "x-kubernetes-validations": [{"rule": rule, "message": message}],
        }
    )


SmCount = Annotated[
    int | Literal["all"], BeforeValidator(_check_sms), int_or_string(1, MAX_SMS, "self == 'all'", _SMS_RULE)
]
Memory = Annotated[
    int | str,
    BeforeValidator(_check_memory),
    int_or_string(
        LEAST_BYTES,
        MOST_BYTES,
        f"self == 'all' || (self.matches(r'^{QUANTITY_PATTERN}$') && isQuantity(self)"
        " && !quantity(self).isLessThan(quantity('1Mi')) && !quantity(self).isGreaterThan(quantity('1Pi')))",
        "should be an amount from 1Mi to 1Pi, such as 16Gi, or `all`",
    ),
]

Policy = Literal["Spread", "Pack"]

_SCHEMA: dict[str, Any] = {
    "required": [],
    "x-kubernetes-validations": [
        *(
            {
                "rule": f"has(self.gpus) || has(self.{name})",
                "fieldPath": f".{name}",
                "reason": "FieldValueRequired",
                "message": "required",
            }
            for name in ("sms", "memory")
        ),
        {
            "rule": "!has(self.gpus) || (!has(self.sms) || string(self.sms) == 'all')"
            " && (!has(self.memory) || string(self.memory) == 'all')",
            "message": _GPUS_RULE,
        },
        {
            "rule": "!has(self.maxSMs) || !has(self.sms) || type(self.maxSMs) != int || type(self.sms) != int"
            " || self.maxSMs >= self.sms",
            "fieldPath": ".maxSMs",
            "message": _MAX_SMS_RULE,
        },
        *(
            {
                "rule": f"{unset} || !has(self.gpus) && (!has(self.sms) || type(self.sms) == int)",
                "fieldPath": f".{name}",
                "message": _NO_NEIGHBOURS,
            }
            for name, unset in (
                ("maxSMs", "!has(self.maxSMs)"),
                ("lend", "!has(self.lend) || self.lend == 'Never'"),
            )
        ),
    ],
}


class Partition(Model):
    """What each replica gets: `sms` and `memory` of one GPU, or whole `gpus`."""

    model_config = ConfigDict(json_schema_extra=_SCHEMA)

    sms: SmCount
    """How many SMs, or `all` for a whole GPU. Rounded up to a multiple of 8 when `clusterSize` is 4 or 8,
    and of 2 otherwise. Required unless `gpus` is set, as is `memory`."""
    memory: Memory
    """GPU memory for the whole container, such as 16Gi. `all` takes all that a GPU offers, and so leaves
    none for another replica."""
    max_sms: SmCount | None = Field(default=None, alias="maxSMs")
    """The most SMs that a replica runs on, or `all`. Beyond `sms`, which stay its own, it borrows those that
    nobody holds and those that neighbours lend. With this set, `sms` can change without a restart."""
    lend: Lend | None = None
    """When neighbours with `maxSMs` may run on this replica's SMs: Never, which is the default, WhenIdle,
    ForBursts or Always. ForBursts is WhenIdle, and also lets a neighbour read a prompt there at any time."""
    gpus: StrictInt | None = Field(default=None, ge=1, le=MAX_GPUS_PER_POD)
    """Whole GPUs of one node, in place of `sms` and `memory`. They run outside MPS with no preload library,
    and the settings below, but for `container`, do nothing."""
    cluster_size: Annotated[Literal[1, 2, 4, 8], BeforeValidator(_refuse_boolean)] = 8
    """The largest thread-block cluster that the kernels launch. With 1 or 2, SMs that large clusters cannot
    reach are usable too, and a larger launch fails. Ignored on GPUs with no clusters."""
    affinity: Literal["Spread", "OneSide"] = "Spread"
    """Spread balances the SMs over both sides and many GPCs, which is fastest for ordinary kernels. OneSide
    keeps them on one side, or the replica waits."""
    profile: Profile = "Balanced"
    """What the workload is bound by. Bandwidth replicas are kept on different GPUs where there is room."""
    memory_traffic: Literal["Full", "Paced"] = "Full"
    """Paced keeps fewer memory reads in flight. That slows this workload's streaming kernels a little, and
    shortens its neighbours' waits for memory. Ignored on a whole GPU."""
    container: str | None = Field(default=None, min_length=1, max_length=63)
    """The container that gets the partition. Needed when there are several; the others see no GPU."""

    @model_validator(mode="before")
    @classmethod
    def _whole_gpus_are_all_of_each(cls, data: object) -> object:
        if not isinstance(data, dict) or data.get("gpus") is None:
            return data
        if any(data.get(name) not in (None, "all") for name in ("sms", "memory")):
            raise ValueError(_GPUS_RULE)
        return {**data, "sms": "all", "memory": "all"}

    @field_validator("max_sms", "lend")
    @classmethod
    def _loans_agree_with_sms(cls, value: int | str | None, info: ValidationInfo) -> int | str | None:
        sms = info.data.get("sms")
        if sms == "all" and value not in (None, "Never"):
            raise ValueError(_NO_NEIGHBOURS)
        if isinstance(sms, int) and isinstance(value, int) and value < sms:
            raise ValueError(f"{_MAX_SMS_RULE}; {value} is less than {sms}")
        return value

    @property
    def memory_bytes(self) -> int | None:
        """None for `all`."""
        return None if self.memory == "all" else parse_bytes(self.memory)

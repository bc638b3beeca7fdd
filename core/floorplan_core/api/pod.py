"""What any pod asks of Floorplan, by its limits and annotations."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from floorplan_core import names
from floorplan_core.api.partition import Partition, Policy
from floorplan_core.api.quantity import parse_millis
from floorplan_core.api.selector import LabelSelector
from floorplan_core.errors import FloorplanError

NVIDIA_RESOURCE = "nvidia.com/gpu"
# Fixed at admission, since a pod's owner references can change while it runs.
OWNER_ANNOTATION = f"{names.GROUP}/owner"
# The `minDomains` of its topology spread constraints, which the scheduler would misjudge for a pinned pod.
MIN_DOMAINS_ANNOTATION = f"{names.GROUP}/min-domains"
# Written by the operator alone.
RESULT_ANNOTATIONS = (names.ALLOCATION_ANNOTATION, names.GPU_ANNOTATION, names.DEVICES_ANNOTATION)

TEMPLATE_PATHS: Mapping[str, tuple[str, ...]] = {
    "Pod": (),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"), ("spec", "template")),
}
"""By kind, the way from an object to its pods' metadata and spec."""

_PREFIX = f"{names.GROUP}/"
_LIMITS = {names.SMS_RESOURCE: "sms", names.MEMORY_RESOURCE: "memory", names.GPUS_RESOURCE: "gpus"}
_SETTINGS = {
    f"{_PREFIX}cluster-size": "clusterSize",
    f"{_PREFIX}affinity": "affinity",
    f"{_PREFIX}profile": "profile",
    f"{_PREFIX}memory-traffic": "memoryTraffic",
    names.MAX_SMS_ANNOTATION: "maxSMs",
    names.LEND_ANNOTATION: "lend",
}
_SELECTOR = f"{_PREFIX}gpu-selector"
_PLACEMENT = f"{_PREFIX}placement"
_EXAMPLES = {names.SMS_RESOURCE: "32", names.MEMORY_RESOURCE: "16Gi"}


@dataclass(frozen=True, slots=True)
class PodRequest:
    partition: Partition
    """Its `container` is the one that has the limits."""
    gpu_selector: LabelSelector
    placement: Policy
    path: str
    """Of those limits, for messages."""


def template_of(body: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """An object's pod template, and the prefix of its fields in messages. A Pod is its own."""
    steps = TEMPLATE_PATHS[body["kind"]]
    for step in steps:
        body = _mapping(body.get(step))
    return "".join(f"{step}." for step in steps), body


def owner_of(metadata: Mapping[str, Any]) -> str:
    """A pod's controller as kubectl names it, such as deployment/chat. The slash tells it from a workload."""
    for owner in metadata.get("ownerReferences") or []:
        if owner.get("controller"):
            suffix = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
            if owner["kind"] == "ReplicaSet" and owner["name"].endswith(suffix):
                return f"deployment/{owner['name'].removesuffix(suffix)}"
            return f"{owner['kind'].lower()}/{owner['name']}"
    return f"pod/{metadata.get('name') or str(metadata.get('generateName')).rstrip('-')}"


def request_of(pod: Mapping[str, Any], root: str = "", *, nvidia_gpus: bool = False) -> PodRequest | None:
    """None if it asks for nothing. With `nvidia_gpus`, nvidia.com/gpu is read as floorplan.dev/gpus.

    The FloorplanError names the field, after `root`, and the fix.
    """
    asking = [
        (f"{root}{path}.resources.limits", container, limits)
        for path, container in containers_of(pod)
        if (limits := _limits(container, nvidia_gpus))
    ]
    if not asking:
        return None
    path, container, limits = asking[0]
    if len(asking) > 1:
        raise FloorplanError(f"{asking[1][0]}: only one container may ask for a GPU, and {path} does")
    if ".initContainers[" in path:
        raise FloorplanError(f"{path}: an init container cannot have a GPU; move these to a container")
    annotations = _mapping(_mapping(pod.get("metadata")).get("annotations"))
    fields = {_SETTINGS[key]: _number_or_text(annotations[key]) for key in _SETTINGS if key in annotations}
    fields |= _amounts(limits, path) | {"container": container.get("name")}
    sources = {field: f"{path}[{key}]" for key, field in _LIMITS.items()}
    sources |= {field: _annotation(root, key) for key, field in _SETTINGS.items()}
    try:
        partition = Partition.parse(fields)
    except FloorplanError as error:
        field, _, fault = str(error).partition(": ")
        raise FloorplanError(f"{sources.get(field, path)}: {fault}") from None
    try:
        selector = LabelSelector.from_text(str(annotations.get(_SELECTOR) or ""))
    except FloorplanError as error:
        raise FloorplanError(f"{_annotation(root, _SELECTOR)}: {error}") from None
    placement = annotations.get(_PLACEMENT, "Spread")
    if placement not in get_args(Policy):
        raise FloorplanError(
            f"{_annotation(root, _PLACEMENT)}: should be Spread or Pack, not {placement!r:.40}"
        )
    return PodRequest(partition, selector, placement, path)


def idle_annotations(pod: Mapping[str, Any], request: PodRequest, root: str = "") -> Iterator[str]:
    """A warning for each annotation of Floorplan's that does nothing on this pod."""
    usable = [_SELECTOR, _PLACEMENT, *_SETTINGS]
    for key in map(str, _mapping(_mapping(pod.get("metadata")).get("annotations"))):
        if key in _SETTINGS and request.partition.gpus:
            yield f"{_annotation(root, key)} does nothing for whole GPUs"
        elif key.startswith(_PREFIX) and key not in (
            *usable,
            *RESULT_ANNOTATIONS,
            OWNER_ANNOTATION,
            MIN_DOMAINS_ANNOTATION,
        ):
            yield f"{_annotation(root, key)} does nothing{_suggestion(key, usable)}"


def containers_of(pod: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each with its path. What is malformed is left for the API server to refuse."""
    for kind in ("containers", "initContainers"):
        listed = _mapping(pod.get("spec")).get(kind)
        for index, container in enumerate(listed if isinstance(listed, list) else []):
            if isinstance(container, dict):
                yield f"spec.{kind}[{index}]", container


def _limits(container: Mapping[str, Any], nvidia_gpus: bool) -> dict[str, Any]:
    """Charts write 0 for a resource that is turned off."""
    resources = _mapping(container.get("resources"))
    asked = {**_mapping(resources.get("requests")), **_mapping(resources.get("limits"))}
    asked = {str(key): amount for key, amount in asked.items() if str(amount) != "0"}
    ours = {k: v for k, v in asked.items() if k.startswith(_PREFIX) and k != names.PARTITION_RESOURCE}
    if nvidia_gpus and not ours and NVIDIA_RESOURCE in asked:
        return {names.GPUS_RESOURCE: asked[NVIDIA_RESOURCE]}
    return ours


def _amounts(limits: Mapping[str, Any], path: str) -> dict[str, Any]:
    for key in limits.keys() - _LIMITS.keys():
        raise FloorplanError(f"{path}[{key:.80}]: there is no such resource{_suggestion(key, list(_LIMITS))}")
    if names.GPUS_RESOURCE in limits:
        for key in limits.keys() & _EXAMPLES.keys():
            raise FloorplanError(f"{path}: {names.GPUS_RESOURCE} takes whole GPUs, so leave {key} out")
    else:
        for key in _EXAMPLES.keys() - limits.keys():
            raise FloorplanError(
                f"{path}: {next(iter(limits))} needs {key} beside it, such as {_EXAMPLES[key]}"
            )
    fields = {}
    for key, amount in limits.items():
        if amount == "all":
            raise FloorplanError(
                f"{path}[{key}]: a limit is a number; {names.GPUS_RESOURCE}: 1 gives a whole GPU"
            )
        fields[_LIMITS[key]] = (
            str(amount) if key == names.MEMORY_RESOURCE else _count(amount, f"{path}[{key}]")
        )
    return fields


def _count(amount: Any, path: str) -> int:
    try:
        count, fraction = divmod(parse_millis(str(amount)), 1000)
    except ValueError:
        count, fraction = 0, 1
    if fraction or count < 1:
        raise FloorplanError(f"{path}: should be a whole number from 1 up, not {amount!r:.40}")
    return count


def _number_or_text(value: object) -> object:
    text = str(value).strip()
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else text


def _annotation(root: str, key: str) -> str:
    return f"{root}metadata.annotations[{key:.80}]"


def _suggestion(key: str, known: list[str]) -> str:
    word, words = key.removeprefix(_PREFIX)[:80], [name.removeprefix(_PREFIX) for name in known]
    close = difflib.get_close_matches(word.lower(), words, 1)
    return f"; did you mean {_PREFIX}{close[0]}?" if close else f"; there are {', '.join(known)}"


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}

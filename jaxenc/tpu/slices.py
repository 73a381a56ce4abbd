"""Finds, creates and deletes a slice, with the queued resource behind it if there is one.

Ownership is a label on the slice itself, so that any later process sees it, and so that a slice which
somebody else creates under the same name is never taken for ours.
"""

import dataclasses
import getpass
import json
import posixpath
import re
from typing import Any, Literal

from jaxenc.errors import UnitError
from jaxenc.tpu import gcloud
from jaxenc.tpu.settings import Address, Rental

_LABEL = "jaxenc-created-by"
_LIST_SECONDS = 300
_CHANGE_SECONDS = 3600

Phase = Literal["absent", "pending", "ready", "lost", "stopped"]
"""`pending`: on its way to another phase. `lost`: the cloud took it. `stopped`: a person did."""

_NODE_PHASES: dict[str, Phase] = {
    "READY": "ready",
    "STOPPED": "stopped",
    **dict.fromkeys(("PREEMPTED", "TERMINATED", "HIDDEN", "UNKNOWN"), "lost"),
}


@dataclasses.dataclass(frozen=True)
class Slice:
    phase: Phase
    state: str = ""
    """In the cloud's own word."""
    is_ours: bool = False
    accelerator_type: str | None = None
    hosts: int = 0
    request: str | None = None
    """The name of its queued resource."""


def _owner() -> str:
    """Each user has a home and a lock of their own on the workers, and can't see another's job there."""
    return re.sub(r"[^a-z0-9_-]", "-", getpass.getuser().lower())[:63]


def list_command(address: Address, group: str) -> list[str]:
    return gcloud.command(address, group, "list", "--format=json")


def _list(address: Address, group: str) -> list[dict[str, Any]]:
    """Not `describe`, whose error text would be all that tells an absent slice from a failed call."""
    result = gcloud.run(list_command(address, group), _LIST_SECONDS)
    result.raise_if_failed(f"list the TPUs of {address.zone}")
    try:
        return list(json.loads(result.output))
    except ValueError:
        raise UnitError(f"gcloud's list of TPUs isn't JSON: {result.output[:200]!r}") from None


def _request_for(address: Address) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The queued resource that asks for this slice, and the node that it describes."""
    found = [
        (request, spec.get("node", {}))
        for request in _list(address, "queued-resources")
        for spec in request.get("tpu", {}).get("nodeSpec", ())
        if spec.get("nodeId") == address.name
    ]
    # Ended requests stay listed until they are deleted, beside a newer one for the same node.
    return max(found, key=lambda pair: pair[0].get("createTime", ""), default=None)


def look(address: Address) -> Slice:
    nodes = {posixpath.basename(node["name"]): node for node in _list(address, "tpu-vm")}
    node = nodes.get(address.name)
    queued = _request_for(address) if node is None or node.get("queuedResource") else None
    described = node or (queued[1] if queued else None)
    if described is None:
        return Slice("absent")
    state = described.get("state", "")
    phase, name = _NODE_PHASES.get(state, "pending"), None
    if queued:
        name, status = posixpath.basename(queued[0]["name"]), queued[0].get("state", {})
        has_ended = status.get("state") in ("SUSPENDED", "FAILED")
        if has_ended or status.get("state") == "SUSPENDING" or node is None:
            ending: Phase = "stopped" if status.get("stateInitiator") == "USER" else "lost"
            state, phase = status.get("state", ""), ending if has_ended else "pending"
    is_ours = described.get("labels", {}).get(_LABEL) == _owner()
    # Each worker has an endpoint on each of the slice's networks.
    hosts = len(described.get("networkEndpoints", ())) // max(1, len(described.get("networkConfigs", ())))
    return Slice(phase, state, is_ours, described.get("acceleratorType"), hosts, name)


def create_command(address: Address, rental: Rental) -> list[str]:
    if rental.queued:
        group, flags = (
            "queued-resources",
            [f"--node-id={address.name}", f"--runtime-version={rental.runtime}"],
        )
    else:
        group, flags = "tpu-vm", [f"--version={rental.runtime}"]
    flags += [f"--accelerator-type={rental.accelerator_type}", f"--labels={_LABEL}={_owner()}"]
    if rental.spot:
        flags.append("--spot")
    return gcloud.command(address, group, "create", address.name, *flags)


def create(address: Address, rental: Rental) -> None:
    gcloud.run(create_command(address, rental), _CHANGE_SECONDS).raise_if_failed(f"create {address.name}")


def delete_command(address: Address, request: str | None) -> list[str]:
    if request:
        return gcloud.command(address, "queued-resources", "delete", request, "--force")
    return gcloud.command(address, "tpu-vm", "delete", address.name)


def delete_if_ours(address: Address) -> Slice:
    """Returns what was there. It looks afresh, since the name may have changed hands."""
    found = look(address)
    if found.is_ours:
        result = gcloud.run(delete_command(address, found.request), _CHANGE_SECONDS)
        if result.status:
            left = look(address)
            if left.is_ours and left.state != "DELETING":  # Else another process got there first.
                raise UnitError(f"gcloud couldn't delete {address.name}: {result.complaint}")
    return found

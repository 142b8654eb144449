"""Parses AdmissionReview v1 requests and encodes the responses."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import orjson

from gpuslice.core.errors import GpusliceError
from gpuslice.core.objects import Object, Pod
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.replies import parse_reply
from webhook.outcome import Outcome

API_VERSION = "admission.k8s.io/v1"
T = TypeVar("T")
_TYPE_NAMES: dict[type, str] = {dict: "an object", str: "a string", bool: "true or false"}
_LONGEST_UID = 128


class MalformedReview(GpusliceError):
    def __init__(self, message: str, uid: str = "") -> None:
        super().__init__(message)
        self.uid = uid


class Present(NamedTuple):
    """The unfinished pods and the ReplicaSets that a workload's selector matches. Some may be another's."""

    pods: Sequence[Pod] = ()
    replica_sets: Sequence[Object] = ()


@dataclass(slots=True)
class Review:
    object: Json
    kind: str = "Pod"
    group: str = ""
    operation: str = "CREATE"
    subresource: str = ""
    old_object: Json = field(default_factory=dict)
    namespace: str = "default"
    user: str = ""
    dry_run: bool = False
    uid: str = ""
    # The apiVersion and the plural of the object that a subresource belongs to.
    resource: tuple[str, str] | None = None
    # None unless they were read for this review.
    present: Present | None = None
    # All that authentication says of the user: username, uid, groups and extra.
    user_info: Json = field(default_factory=dict)


def parse_review(body: bytes) -> Review:
    try:
        envelope = parse_reply(body)
    except orjson.JSONDecodeError as error:
        raise MalformedReview(f"the body is not usable JSON: {error}") from None
    if not isinstance(envelope, dict) or envelope.get("apiVersion") != API_VERSION:
        raise MalformedReview(f"the body must be an AdmissionReview of {API_VERSION}")
    request = mapping(envelope, "request")
    uid = request.get("uid")
    if not isinstance(uid, str) or not 0 < len(uid) <= _LONGEST_UID:
        raise MalformedReview(f"request.uid must be a string of at most {_LONGEST_UID} characters")

    def take(owner: Json, key: str, kind: type[T], default: T | None = None, within: str = "request") -> T:
        found: Any = owner.get(key)
        if found is None and default is not None:
            return default
        if not isinstance(found, kind):
            state = "is missing" if found is None else f"must be {_TYPE_NAMES[kind]}"
            raise MalformedReview(f"{within}.{key} {state}", uid)
        return found

    kind = take(request, "kind", dict)
    operation = take(request, "operation", str)
    subresource, parent = take(request, "subResource", str, ""), mapping(request, "resource")
    api_version = f"{parent.get('group') or ''}/{parent.get('version')}".lstrip("/")
    user_info = take(request, "userInfo", dict, {})
    return Review(
        object=take(request, "object", dict, {} if operation == "DELETE" else None),
        kind=take(kind, "kind", str, within="request.kind"),
        group=take(kind, "group", str, "", within="request.kind"),
        operation=operation,
        subresource=subresource,
        old_object=take(request, "oldObject", dict, None if operation == "UPDATE" else {}),
        namespace=take(request, "namespace", str, ""),
        user=take(user_info, "username", str, "", within="request.userInfo"),
        dry_run=take(request, "dryRun", bool, False),
        uid=uid,
        resource=(api_version, str(parent.get("resource"))) if subresource and parent else None,
        user_info=user_info,
    )


def encode_outcome(uid: str, outcome: Outcome) -> bytes:
    response: Json = {"uid": uid, "allowed": not outcome.problems}
    if outcome.problems:
        # With the reason Invalid, kubectl would print structured causes in place of the message.
        response["status"] = {"code": 403, "reason": "Forbidden", "message": outcome.denial()}
    elif outcome.patch:
        response["patchType"] = "JSONPatch"
        response["patch"] = base64.b64encode(orjson.dumps(outcome.patch)).decode()
    if outcome.warnings or outcome.preview:
        response["warnings"] = outcome.warning_lines()
    return _enveloped(response)


def encode_failure(uid: str, code: int, message: str) -> bytes:
    """Encodes the response to a review that could not be checked, as opposed to one that was denied."""
    return _enveloped({"uid": uid, "allowed": False, "status": {"code": code, "message": message}})


def _enveloped(response: Json) -> bytes:
    return orjson.dumps({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response})

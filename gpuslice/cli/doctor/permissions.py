"""Checks the service accounts' permissions with SubjectAccessReviews, so that any authorizer's grant counts."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.core.errors import listed
from gpuslice.core.group_kinds import group_kinds
from gpuslice.core.names import Install
from gpuslice.core.rawjson import sequence
from gpuslice.core.settings.install import Settings
from gpuslice.kube.paths import object_path


class Permission(NamedTuple):
    verb: str
    # Such as pods/binding, or leases.coordination.k8s.io.
    resource: str
    name: str = ""
    namespace: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource} {self.name}".rstrip()


def _each(verbs: str, resource: str, name: str = "", namespace: str = "") -> Iterator[Permission]:
    return (Permission(verb, resource, name, namespace) for verb in verbs.split())


def scheduler_permissions(install: Install, settings: Settings, *, keeps_secret: bool) -> Iterator[Permission]:
    yield from _each("get list watch patch", "pods")
    yield from _each("create", "pods/binding")
    yield from _each("create", "events")
    yield from _each("get list watch" if settings.device_plugin == "gpuslice" else "get list watch patch", "nodes")
    yield from _each("list watch", "resourcequotas")
    yield from _each("get", "deployments.apps")
    yield from _each("list watch", "priorityclasses.scheduling.k8s.io")
    yield from _each("list watch", "deviceclasses.resource.k8s.io")
    for group_kind in group_kinds(settings):
        yield from _each("list watch", group_kind.resource)
    yield from _each("get update", "leases.coordination.k8s.io", install.scheduler, install.namespace)
    yield from _each("get list watch create patch", "configmaps", install.moves_config_map, install.namespace)
    yield from _each("get", "configmaps", install.settings_config_map, install.namespace)
    yield from _each("create", "subjectaccessreviews.authorization.k8s.io")
    for kind in ("mutating", "validating"):
        resource = f"{kind}webhookconfigurations.admissionregistration.k8s.io"
        yield from _each("list watch patch", resource, install.webhook_configuration)
    yield from _each("create", "pods/eviction")
    if settings.preemption:
        yield from _each("list", "poddisruptionbudgets.policy")
    if settings.uses_own_plugin:
        yield from _each("get", "pods/proxy", namespace=install.namespace)
    if settings.pools:
        yield from _each("create delete", "pods", namespace=install.namespace)
        yield from _each("get", "podtemplates", install.placeholder, install.namespace)
    if settings.consolidation.enabled:
        yield from _each("get create patch", "configmaps", install.consolidation_config_map, install.namespace)
    if keeps_secret:
        yield from _each("create list watch patch", "secrets", install.certificate_secret, install.namespace)
    # One of each of the built-in roles that kube-scheduler needs.
    yield from _each("patch", "pods/status")
    yield from _each("update", "persistentvolumeclaims")


def plugin_permissions(settings: Settings) -> Iterator[Permission]:
    yield from _each("list watch", "pods")
    yield from _each("list watch patch", "nodes")
    yield from _each("create", "events")
    yield from _each("get", "runtimeclasses.node.k8s.io")
    yield from _each("list watch", "resourceslices.resource.k8s.io")
    if settings.plugin.idle.enabled:
        yield from _each("get", "namespaces")
    if settings.plugin.overuse.evict or settings.plugin.idle.evict:
        yield from _each("create", "pods/eviction")


async def check_permissions(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    install, settings = survey.install, survey.settings
    deployment = await survey.own_object("apps/v1", "deployments", install.scheduler)
    containers = sequence(deployment, "spec", "template", "spec", "containers")
    mounts_certificate = any(arg.startswith("--tls-dir") for c in containers for arg in sequence(c, "args"))
    needs = {install.scheduler: list(scheduler_permissions(install, settings, keeps_secret=not mounts_certificate))}
    if settings.uses_own_plugin:
        needs[install.device_plugin] = list(plugin_permissions(settings))

    for account, permissions in needs.items():
        subject = f"Service account {install.namespace}/{account}"
        if await survey.own_object("v1", "serviceaccounts", account) is None:
            yield Diagnosis("permission-missing", f"{subject} does not exist.", survey.restore)
            continue
        allowed = await asyncio.gather(*(_is_allowed(survey, account, permission) for permission in permissions))
        if denied := [str(permission) for permission, ok in zip(permissions, allowed, strict=True) if not ok]:
            fix = f"The chart's roles grant that. {survey.restore}"
            yield Diagnosis("permission-missing", f"{subject} may not {listed(denied, 12)}.", fix)


async def _is_allowed(survey: ClusterState, account: str, permission: Permission) -> bool:
    namespace = survey.install.namespace
    kind, _, subresource = permission.resource.partition("/")
    resource, _, group = kind.partition(".")
    question = {
        "user": f"system:serviceaccount:{namespace}:{account}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
        "resourceAttributes": {
            **permission._asdict(),
            "group": group,
            "resource": resource,
            "subresource": subresource,
        },
    }
    review = await survey.kube.create(
        object_path("authorization.k8s.io/v1", "subjectaccessreviews"), {"spec": question}
    )
    return bool(review["status"]["allowed"])

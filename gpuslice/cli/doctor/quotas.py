"""Warns of ResourceQuotas that cap nothing or the wrong thing, and of namespaces that hold more than their cap."""

from collections.abc import AsyncIterator

from allocator.query.view import LedgerView
from allocator.scheduling.placer import Placer
from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.kube.paths import RESOURCE_QUOTAS
from webhook.context import Context
from webhook.validation.quotas import exceeded_caps, quota_warnings


async def check_quotas(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    ledger = survey.ledger
    context = Context(survey.settings, LedgerView(ledger, Placer(ledger)), survey.install)
    for quota in await survey.kube.list_all(RESOURCE_QUOTAS):
        name, namespace = quota["metadata"]["name"], quota["metadata"]["namespace"]
        edit = f"With `kubectl -n {namespace} edit resourcequota {name}`"
        for finding in quota_warnings(quota, namespace, context):
            effect, _, fix = finding.message.partition("; ")
            problem = f"ResourceQuota {namespace}/{name}, at {finding.path}: {effect}."
            yield Diagnosis("quota-key", problem, f"{edit}: {fix}.", only_a_warning=True)
        for cap, used in exceeded_caps(quota, namespace, context):
            problem = (
                f"The pods of namespace {namespace} hold {cap.amount(used)}, and ResourceQuota {name} caps {cap.key} "
                f"at {cap.amount(cap.hard)}. They keep running, and no new pod gets more."
            )
            fix = f"End pods that hold {cap.amount(used - cap.hard)}, or raise the quota."
            yield Diagnosis("quota-exceeded", problem, fix, only_a_warning=True)

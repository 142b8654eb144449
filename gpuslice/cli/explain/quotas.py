"""Explains a pod that waits for its namespace's quota, or that Kubernetes refuses to create for one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from allocator.state.ledger import Ledger
from gpuslice.cli.explain.explanation import Explanation
from gpuslice.core.allocation import allocation_of
from gpuslice.core.errors import GpusliceError, listed
from gpuslice.core.native_quota import CHARGED
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_finished
from gpuslice.core.quota import Granted, OverQuota, granted
from webhook.validation.quota_room import charged_mib

_MOST_HOLDERS = 8


def with_quota(
    explanation: Explanation, caps: Sequence[OverQuota], needed: Granted, namespace: str, ledger: Ledger
) -> Explanation:
    """Leads a waiting pod's explanation with the caps that it is over.

    The explanation has only its other obstacles. `needed` is what the pod would take of the cards that have room.
    """
    over, cap = caps[0], caps[0].cap
    if cap.problem:
        return Explanation("waiting", f"waits: {over}", fixes=[f"Have {cap.key} corrected in that quota."])
    holders = {
        pod.name: amount
        for pod in ledger.bound.values()
        if pod.namespace == namespace and cap.covers(pod.scope) and (amount := granted(pod.grants).of(cap.capped))
    }
    unit = "MiB" if cap.capped == "memory" else "cores"
    details = _held_by({name: (amount, f"{amount} {unit}") for name, amount in holders.items()})
    details += [f"Also, {each.numbers}." for each in caps[1:]]
    fixes = [f"Have the quota raised: {_raising(caps, needed, namespace)}."]
    # The tightest cap of each kind comes last, and stays.
    tightest = {each.cap.capped: each for each in sorted(caps, key=lambda each: each.used - each.cap.hard)}.values()
    if all(each.used < each.cap.hard for each in caps):
        left = " and ".join(each.cap.amount(each.cap.hard - each.used) for each in tightest)
        fixes.insert(0, f"Ask for at most {left}, over all the pod's containers and cards.")
    if over.less_elsewhere:
        fixes.append("Wait for room on cards where it takes less.")
    if all(each.wanted <= each.cap.hard for each in caps):
        excess = " and ".join(each.cap.amount(each.used + each.wanted - each.cap.hard) for each in tightest)
        scoped = " in the quota's scope" if any(each.cap.scopes for each in caps) else ""
        fixes.append(f"Wait for pods{scoped} that hold {excess} to end, or end them.")
    if explanation.summary:
        details.append(f"Quota aside, it {explanation.summary}.")
        fixes += [f"And for a card: {fix}" for fix in explanation.fixes]
    summary = f"waits {'until its quota is raised' if over.never_fits else 'for quota'}: {over.numbers}"
    report = {"name": cap.quota, "key": cap.key, "unit": unit, "hard": cap.hard, "used": over.used}
    report |= {"wanted": over.wanted, "pods": holders}
    return Explanation("waiting", summary, details + explanation.details, explanation.nodes, fixes, report)


def _raising(caps: Iterable[OverQuota], needed: Granted, namespace: str) -> str:
    """The commands, one for each ResourceQuota, that raise the caps just enough for the pod to start."""
    quotas: dict[str, dict[str, str]] = {}
    for cap, used, wanted, _ in caps:
        enough = used + max(wanted, needed.of(cap.capped))
        quotas.setdefault(cap.quota, {})[cap.key] = f"{enough}{'Mi' if cap.capped == 'memory' else ''}"
    return " and ".join(
        f"`kubectl -n {namespace} patch resourcequota {name} -p '{json.dumps({'spec': {'hard': hard}})}'`"
        for name, hard in quotas.items()
    )


def holders_named_in(message: str, pods: Iterable[Pod]) -> list[str]:
    """The pods that hold GPUs, if Kubernetes' or our scheduler's message is about a quota on them."""
    holders = {}
    for pod in (each for each in pods if not is_finished(each)):
        name = pod["metadata"]["name"]
        with suppress(GpusliceError):
            if "exceeded quota" in message and CHARGED in message and (mib := charged_mib(pod)):
                holders[name] = (mib, f"charged {mib} MiB")
            elif "ResourceQuota" in message and (allocation := allocation_of(pod)):
                mib, cores = granted(allocation.held(pod["spec"]))
                holders[name] = (mib, f"{mib} MiB, {cores} cores")
    return _held_by(holders, "The namespace's GPU pods are")


def _held_by(holders: Mapping[str, tuple[int, str]], lead: str = "It is held by") -> list[str]:
    largest = sorted(holders, key=lambda name: (-holders[name][0], name))
    return [f"{lead} {listed([f'{name} ({holders[name][1]})' for name in largest], _MOST_HOLDERS)}."] if holders else []

"""The pods by which an autoscaler is asked for nodes, and which of them to create and delete. It talks to nothing.

A placeholder avoids the nodes of pods with the tenant label, which it has itself, so each needs a node of its own. A
keeper has the label too. It is put on an empty node, to keep placeholders off and the autoscaler from removing it.
Names are fixed, so that a lost reply or a second leader cannot make one too many.

A GPU pod is labelled only once it is bound. Anti-affinity works both ways, and kube-scheduler 1.34 does not try a pod
again when the placeholder that kept it off a node is deleted.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from itertools import count, islice
from typing import NamedTuple

import orjson

from allocator.autoscaling.nodes import admits_placeholder
from allocator.autoscaling.planner import Decision
from allocator.state.demand import PODS
from allocator.state.info import DO_NOT_DISRUPT, REQUIRED, PodInfo
from allocator.state.ledger import Ledger
from allocator.state.node_state import NodeState
from allocator.state.pools import pool_of
from gpuslice.core import names
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.pods import is_finished
from gpuslice.core.rawjson import Json, annotations_of, mapping
from gpuslice.core.settings.pools import HOSTNAME, Pool

_AWAY_FROM_TENANTS = {
    "topologyKey": HOSTNAME,
    "namespaceSelector": {},
    "labelSelector": {"matchLabels": {names.TENANT: "true"}},
}
_LABELLED = orjson.dumps({names.TENANT: "true"})[1:-1]
# Beyond one for each node, which must come before any placeholder.
_LABELS_PER_STEP = 32
# Without these, an autoscaler may remove a node while its driver is being installed.
_NOT_TO_BE_EVICTED = {DO_NOT_DISRUPT: "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


class Existing(NamedTuple):
    """A placeholder or a keeper."""

    uid: str
    name: str
    pool: str
    is_keeper: bool
    node: str
    # Unix time, of the first in a line of replacements.
    created: float
    has_ended: bool = False
    # Its selector or tolerations are not those of its pool as it is now declared.
    is_outdated: bool = False

    def is_overdue(self, pool: Pool, now: float) -> bool:
        return now - self.created >= pool.provision_seconds

    def is_astray(self, ledger: Ledger) -> bool:
        """Whether it has settled on a node that was there before it."""
        return self.node in ledger.nodes and ledger.nodes[self.node].info.created < self.created


class New(NamedTuple):
    name: str
    pool: Pool
    # Set for a keeper.
    node: str = ""
    # Set for a placeholder that inherits the deadline of another.
    since: float | None = None


class Changes(NamedTuple):
    """To be made in this order, so that no node is open to a placeholder in between."""

    # GPU pods that lack the label. A node's keeper is needed only if none of its pods can be given that.
    to_label: list[PodInfo]
    keepers: list[New]
    to_delete: list[Existing]
    placeholders: list[New]


def read_existing(pod: Pod, pools: Mapping[str, Pool]) -> Existing:
    metadata, spec, labels = pod["metadata"], pod["spec"], mapping(pod, "metadata", "labels")
    name = labels.get(names.KEEPER) or labels.get(names.PLACEHOLDER, "")
    annotations = annotations_of(pod)
    since = annotations.get(names.ASKED_SINCE, "")
    created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
    return Existing(
        metadata["uid"],
        metadata["name"],
        name,
        names.KEEPER in labels,
        spec.get("nodeName", ""),
        min(created, float(since)) if since.isdecimal() else created,
        is_finished(pod) or "deletionTimestamp" in metadata,
        name not in pools or annotations.get(names.POOL_DIGEST) != _digest(pools[name]),
    )


def manifest(new: New, template: Json, install: Install) -> Json:
    """The pod, from the chart's PodTemplate. That owns it, so it goes with the last pool and with the install."""
    name, pool, node, since = new
    inherited = {} if since is None else {names.ASKED_SINCE: str(int(since))}
    owner = {"apiVersion": "v1", "kind": "PodTemplate", **{key: template["metadata"][key] for key in ("name", "uid")}}
    role = names.KEEPER if node else names.PLACEHOLDER
    where = {"nodeName": node} if node else {"affinity": {"podAntiAffinity": {REQUIRED: [_AWAY_FROM_TENANTS]}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {**install.labels(names.PLACEHOLDER_COMPONENT), role: pool.name, names.TENANT: "true"},
            "annotations": {**_NOT_TO_BE_EVICTED, names.POOL_DIGEST: _digest(pool), **inherited},
            "ownerReferences": [owner],
        },
        "spec": {
            **template["template"]["spec"],
            **where,
            "nodeSelector": pool.node_selector,
            "tolerations": pool.pod_tolerations,
            # So that kubelet frees the node even if no allocator runs.
            "activeDeadlineSeconds": pool.provision_seconds,
        },
    }


def plan_changes(
    existing: Collection[Existing], decision: Decision, before: Decision, ledger: Ledger, install: Install, now: float
) -> Changes:
    """What brings the pods into line with the decision. A count changes only as far as the one `before` agrees."""
    pools, taken = {pool.name: pool for pool in ledger.settings.pools}, {each.name for each in existing}
    valid = [e for e in existing if not (e.has_ended or e.is_outdated or e.is_overdue(pools[e.pool], now))]
    kept: list[Existing] = []
    placeholders: list[New] = []
    for name, pool in pools.items():
        fewest, most = sorted((decision.missing[name], before.missing[name]))
        own = [each for each in valid if each.pool == name and not each.is_keeper]
        starting = decision.starting.get(name, ())
        # The pod watch can show a node before the node watch does.
        asking = [each for each in own if each.node in starting or each.node not in ledger.rooms]
        # Those with a node stay first, and then the oldest, or new demand would put the deadline off.
        kept += sorted(asking, key=lambda each: (not each.node, each.created, each.name))[:most]
        free = (each for number in count(1) if (each := f"{install.placeholder}-{name}-{number}") not in taken)
        inherited = (each.created for each in own if each not in asking and each.is_astray(ledger))
        for each in islice(free, max(0, fewest - len(asking))):
            placeholders.append(New(each, pool, since=next(inherited, None)))

    growing = [pools[name] for name in sorted({e.pool for e in kept} | {new.pool.name for new in placeholders})]
    open_nodes = dict(_open_nodes(growing, decision, ledger))
    keepers = {each.node: each for each in valid if each.is_keeper and each.node in open_nodes}
    staying = {*kept, *keepers.values()}
    # kubelet would fail a keeper on a full node, where no placeholder fits either.
    unkept = {
        node: pool for node, pool in open_nodes.items() if node not in keepers and ledger.nodes[node].left(PODS) > 0
    }
    first = [pod for node in open_nodes for pod in islice(_bound_tenants(ledger.nodes[node], ledger), 1)]
    nodes = (
        (n for n in ledger.nodes.values() if any(pool.selects(n.info.labels) for pool in growing)) if growing else ()
    )
    others = (pod for node in nodes for pod in _bound_tenants(node, ledger) if _LABELLED not in pod.labels)
    return Changes(
        list({pod.uid: pod for pod in (*first, *islice(others, _LABELS_PER_STEP))}.values()),
        [New(_keeper_name(node, taken, install), pool, node) for node, pool in unkept.items()],
        [each for each in existing if each not in staying],
        placeholders,
    )


def _open_nodes(growing: list[Pool], decision: Decision, ledger: Ledger) -> Iterator[tuple[str, Pool]]:
    """The nodes that a placeholder would settle on to no purpose, and the empty ones that waiting pods count on."""
    starting = set[str]().union(*decision.starting.values())
    for name in (ledger.nodes.keys() if growing else decision.counted_on & ledger.nodes.keys()) - starting:
        node = ledger.nodes[name]
        pool = next((each for each in growing if each.selects(node.info.labels)), None)
        if pool is None and name in decision.counted_on and not any(_bound_tenants(node, ledger)):
            pool = pool_of(node.info, ledger.settings)
        if pool and admits_placeholder(node, pool):
            tenants = _bound_tenants(node, ledger)
            if not any(_LABELLED in pod.labels for pod in tenants):
                yield name, pool


def _bound_tenants(node: NodeState, ledger: Ledger) -> Iterator[PodInfo]:
    return (pod for pod in node.tenants.values() if pod.grants and pod.ends_at is None and pod.uid in ledger.bound)


def _keeper_name(node: str, taken: Collection[str], install: Install) -> str:
    """A node's name may be too long to go into a pod's. The number lets a keeper come before the last one goes."""
    stem = f"{install.name}-keeper-{hashlib.sha256(node.encode()).hexdigest()[:10]}"
    return next(name for number in count(1) if (name := f"{stem}-{number}") not in taken)


def _digest(pool: Pool) -> str:
    return hashlib.sha256(orjson.dumps([pool.node_selector, pool.pod_tolerations])).hexdigest()[:16]

import json

import pytest

from allocator.backends.registry import foreign_backend_for
from gpuslice.cli.inspection.cards import visible_nodes, visible_waiting
from gpuslice.cli.inspection.visible import assumed_settings
from gpuslice.cli.top.command import show_report, top_report
from gpuslice.core import names
from gpuslice.core.allocation import Allocation, Grant
from gpuslice.core.quantity import MIB
from gpuslice.core.settings.install import settings_from
from gpuslice.core.usage import CardUsage, UsageReport
from tests.allocator.backends.objects import node_with, pod_with, settings_for
from tests.builders import CORES, COUNT, MEMORY, node, pod
from tests.cli.top.objects import CARD_MIB, running, share, using, visible
from tests.docs.pages import DOCS, blocks

NATIVE = f"requests.{names.TOTAL_MEMORY}"
KINDS = ("cards", "pods", "namespaces")
USAGE = UsageReport(
    cards={"n-0": CardUsage(memory_bytes=6600 * MIB, cores=62.4)},
    pods={
        "uid-notebook": using(share(2000, 11, mib=1500, cores=0), idle=3 * 3600),
        "uid-train": using(share(5000, 70, cores=62.4)),
    },
)


def quota(namespace, hard, used=None, **spec):
    metadata = {"name": "gpu", "namespace": namespace, "uid": f"uid-{namespace}"}
    return {"metadata": metadata, "spec": {"hard": hard, **spec}, "status": {"used": used or {}}}


def waiting(name, namespace):
    unbound = pod(name, 4096, schedulerName="gpuslice")
    unbound["metadata"] |= {"namespace": namespace, "creationTimestamp": "2026-01-01T00:00:00Z"}
    return unbound


def teams(*more, **options):
    return visible(
        node("n", CARD_MIB, CARD_MIB),
        running("train", {MEMORY: 4096, CORES: 40}, namespace="vision"),
        running("notebook", {MEMORY: 8192, CORES: 30}, namespace="research"),
        running("new", 2048, namespace="research", first_card=1),
        waiting("next", "research"),
        *more,
        quotas=[
            quota("research", {f"limits.{MEMORY}": "12Gi", f"limits.{CORES}": "50", "pods": "9"}),
            quota("empty", {NATIVE: "40Gi"}, {NATIVE: "0"}),
            quota("vision", {NATIVE: "16Gi"}, {NATIVE: "4Gi"}),
            quota("no-gpus", {"pods": "9"}),
        ],
        **options,
    )


def in_the_manual(arguments):
    examples = (block.split("\n", 1) for block in blocks(DOCS / "tasks" / "top.md", "console"))
    return dict(examples)[f"$ gpuslice top {arguments}"]


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(kind, cluster, usage=USAGE, why=None):
        report = top_report(kind, cluster, usage, why)
        show_report(kind, json.loads(json.dumps(report)), cluster.namespace)
        return capsys.readouterr().out

    return show


def test_cards_show_use_within_grants_within_their_size(printed):
    expected = """\
CARD  MEMORY MiB             CORES        SIZE   PODS
n/0   ████▒▒▒▒░░ 6600/12288  ███▒░ 63/70  16384  2
n/1   ▒░░░░░░░░░    ?/2048   ░░░░░  ?/0   16384  1

█ used  ▒ granted  ░ free  Figures: used/granted, ? unknown, + at least
2 cards: 14336 MiB granted, at least 6600 used; 70 cores granted, at least 63 used.
Use is unknown where the device plugin has not measured it: a pod that is starting, or MIG compute.
"""
    assert printed("cards", teams()) == expected


def test_pods_come_by_unused_memory_with_peak_idle_time_and_advice(printed):
    assert printed("pods", teams()) == in_the_manual("pods -A")


def test_namespaces_have_their_quotas_and_say_where_use_is_partly_known(printed):
    assert printed("namespaces", teams()) == in_the_manual("namespaces")


def test_grants_alone_where_nothing_is_measured(printed):
    expected = """\
POD                MEMORY MiB       CORES
research/notebook  ▒▒▒▒▒▒▒▒▒▒ 8192  ▒▒▒▒  30
vision/train       ▒▒▒▒▒      4096  ▒▒▒▒▒ 40
research/new       ▒▒         2048         0

▒ granted  ░ free
3 pods: 14336 MiB granted; 70 cores granted.
Use is unknown: why.
Not listed: 1 pod waiting for a share; `gpuslice status` says why.
"""
    assert printed("pods", teams(), UsageReport(), "Use is unknown: why.") == expected


def test_a_pod_that_never_starts_is_told_from_one_that_works(printed):
    stuck = running("stuck", 1024) | {"status": {"phase": "Pending"}}
    usage = UsageReport(pods={"uid-stuck": using(share(0, 0), idle=None, observed=0)})
    text = printed("pods", visible(node("n", CARD_MIB), stuck, namespace="default"), usage)
    assert "not running yet: it holds its share" in text and "no suggestion" not in text


@pytest.mark.parametrize("kind", KINDS)
def test_a_namespace_with_nothing_has_no_row_since_it_may_be_misspelt(printed, kind):
    assert (
        printed(kind, visible(node("n", CARD_MIB), running("p", 1024), namespace="nope"))
        == "No pod in namespace nope holds a share.\n"
    )


def test_json_has_null_for_what_is_unknown_and_the_same_keys():
    notebook, train, new = top_report("pods", teams(), USAGE, None)["pods"]
    assert notebook["memoryMiB"] == {"granted": 8192, "used": 1500, "usedAtLeast": 1500}
    assert notebook["suggestions"] == [{"container": "c0", "limits": {MEMORY: "2560", CORES: "15"}, "remark": ""}]
    assert [(over["resource"], over["used"]) for over in train["overShare"]] == [("memoryMiB", 5000), ("cores", 63)]
    assert new.keys() == notebook.keys() and new["cores"] == {"granted": 0, "used": None, "usedAtLeast": None}
    assert {new[key] for key in ("peakMemoryMiB", "peakCores", "idleSeconds", "observedSeconds", "overShare")} == {None}
    research = top_report("namespaces", teams(), USAGE, None)["namespaces"][0]
    assert research["memoryMiB"] == {"granted": 10240, "used": None, "usedAtLeast": 1500}


def test_a_pods_peak_adds_up_as_its_grants_do():
    use = using(share(1000, 5), share(2000, None))
    use.containers["i0"] = {"n-0": share(2500, 5, mib=0, cores=0)}
    cluster = visible(running("p", 4096, 4096, init=[("init", 4096)]))
    (found,) = top_report("pods", cluster, UsageReport(pods={"uid-p": use}), None)["pods"]
    assert (found["memoryMiB"]["granted"], found["memoryMiB"]["used"], found["peakMemoryMiB"]) == (8192, 3000, 3000)
    assert (found["cores"]["used"], found["peakCores"]) == (None, None)


@pytest.mark.parametrize(
    ("hard", "used", "limits"),
    [
        ({f"limits.{MEMORY}": "5500"}, None, {MEMORY: "5500"}),
        ({NATIVE: "8Gi"}, {NATIVE: "7Gi"}, {MEMORY: "5120"}),
        ({NATIVE: "8Gi"}, {NATIVE: "8Gi"}, {}),
        ({f"limits.{CORES}": "0"}, None, {MEMORY: "6144"}),
    ],
)
def test_no_more_is_suggested_than_quota_has_left(hard, used, limits):
    cluster = visible(node("n", CARD_MIB), running("train", 4096), quotas=[quota("default", hard, used)])
    (found,) = top_report("pods", cluster, USAGE, None)["pods"]
    assert found["suggestions"][0]["limits"] == limits


def test_without_the_settings_no_card_is_called_lost():
    """Only they say whose inventory to read."""
    cluster = visible(
        node_with({"hami.io/node-nvidia-register": "n-0,10,15360,100,T4,0,true:"}),
        running("p", 4096),
        has_settings=False,
    )
    (report,) = visible_nodes(cluster)
    assert [card["uuid"] for card in report["cards"]] == ["n-0"] and not report["lost"]


def test_status_names_the_cap_that_holds_a_pod_back_and_only_for_that_namespace():
    held, free = visible_waiting(teams(waiting("other", "vision")))
    assert f"caps limits.{MEMORY} at 12288 MiB" in held["reason"] and free["reason"].startswith("a card has room")


def test_quotas_that_may_not_be_read_are_unknown_and_not_absent():
    report = top_report("namespaces", visible(running("p", 1024), has_quotas=False), USAGE, None)
    assert report["namespaces"][0]["quotas"] is None and "may not list ResourceQuotas" in report["notes"][-1]


def test_a_scoped_quota_counts_only_its_pods_and_a_lowered_one_says_so(printed):
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}]}
    pods = running("a", 4096, priorityClassName="high"), running("b", 2048)
    text = printed(
        "namespaces", visible(*pods, quotas=[quota("default", {f"limits.{MEMORY}": "3k"}, scopeSelector=scope)])
    )
    assert f"4096 of 3000 MiB charged to limits.{MEMORY}, by the pods in its scope, over the quota" in text


@pytest.mark.parametrize("kind", KINDS)
def test_an_unreadable_object_harms_only_its_row(printed, kind):
    garbled = running("garbled", 1024, namespace="vision")
    garbled["metadata"]["annotations"][names.ALLOCATION] = "{"
    odd = running("odd", 1024, namespace="vision")
    odd["status"]["containerStatuses"] = [7]
    cluster = teams(garbled, odd, node("broken", annotations={names.INVENTORY: "{"}))
    cluster.ledger.observe_quota(quota("odd", {f"limits.{MEMORY}": "1e2000"}))
    text = printed(kind, cluster, UsageReport.merged([USAGE, UsageReport(pods={"uid-odd": using(share(100, 5))})]))
    expected = {
        "cards": ("Node broken is not shown in full", "6600/13312"),
        "pods": ("unreadable: annotation gpuslice.io/allocation", "unreadable: the pod is unreadable", "1500/8192"),
        "namespaces": ("allows nothing until it can be read", "5100+/5120", "1500+/10240"),
    }
    assert all(words in text for words in expected[kind]), text
    assert "The grants of vision/garbled cannot be read, and are in no total." in text


@pytest.mark.parametrize("kind", KINDS)
def test_a_terminal_of_80_columns_holds_long_names_and_hostile_ones_stay_text(printed, monkeypatch, kind):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    name = "jupyter-" + "x" * 30
    cluster = teams(running(name, 1024, namespace="n" * 40), node("ip-10-0-1-23.eu-west-1.compute.internal", 81920))
    text = printed(kind, cluster, why="\x1b[2J[/bold]")
    assert "\\x1b[2J[/bold]" in text and "\x1b[2J" not in text
    plain = text.replace("\x1b[1m", "").replace("\x1b[2m", "").replace("\x1b[0m", "")
    assert max(len(line) for line in plain.splitlines() if name not in line) <= 80


@pytest.mark.parametrize(
    ("plugin", "annotations", "capacity", "limits"),
    [
        ("hami", {"hami.io/node-nvidia-register": "GPU-a,10,15360,100,T4,0,true:"}, {}, {COUNT: 1, MEMORY: 4096}),
        (
            "volcano-vgpu",
            {"volcano.sh/node-vgpu-register": "GPU-a,10,15360,T4,true:"},
            {},
            {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 4096},
        ),
        ("aliyun", {}, {"aliyun.com/gpu-mem": "15", "aliyun.com/gpu-count": "1"}, {"aliyun.com/gpu-mem": 4}),
        (
            "volcano",
            {},
            {"volcano.sh/gpu-memory": "15360", "volcano.sh/gpu-number": "1"},
            {"volcano.sh/gpu-memory": 4096},
        ),
        (
            "tencent",
            {},
            {"tencent.com/vcuda-core": "100", "tencent.com/vcuda-memory": "60"},
            {"tencent.com/vcuda-core": 10, "tencent.com/vcuda-memory": 16},
        ),
    ],
)
def test_every_device_plugin_shows_its_grants_even_with_no_settings(printed, plugin, annotations, capacity, limits):
    host = node_with(annotations, capacity)
    (card,) = foreign_backend_for(settings_from(settings_for(plugin))).read_offer(host).inventory.cards
    record = Allocation("uid-p", "n", {"c0": (Grant(card.uuid, 4096),)}).encode()
    holder = pod_with(limits, annotations={names.ALLOCATION: record}, phase="Running")
    operator = visible(host, holder, settings=settings_for(plugin))
    tenant = visible(
        holder,
        settings=assumed_settings().model_dump(by_alias=True, exclude_defaults=True),
        namespace="default",
        has_nodes=False,
        has_all_pods=False,
        has_settings=False,
    )
    for cluster in (operator, tenant):
        for kind in KINDS:
            (row,) = top_report(kind, cluster, UsageReport(), "Why.")[kind]
            assert row["memoryMiB"] == {"granted": 4096, "used": None, "usedAtLeast": None}
            text = printed(kind, cluster, UsageReport(), "Why.")
            assert "4096 MiB granted" in text and "used" not in text and "Why." in text


@pytest.mark.parametrize("has_nodes", [True, False])
def test_a_limited_view_never_passes_a_tenants_part_off_as_the_cards_total(has_nodes):
    nodes = [node("n", CARD_MIB, CARD_MIB)] * has_nodes
    cluster = visible(*nodes, running("p", 4096), namespace="default", has_nodes=has_nodes, has_all_pods=False)
    (limited,), (whole,) = visible_nodes(cluster), visible_nodes(teams())
    (card,) = limited["cards"]
    assert limited.keys() == whole.keys() and card.keys() == whole["cards"][0].keys()
    assert (card["memoryMiB"], card["grantedMiB"], card["freeMiB"]) == (CARD_MIB if has_nodes else None, None, None)
    assert not limited["lost"] and not limited["notOffered"]

"""The manual's three teams on a real kubelet, with two replicas of `serve` and a real Prometheus.

Only the driver is a stand-in. The page's commands set the cluster up, and must print what the page shows.
"""

import re
import time

import pytest
import yaml

from tests.cluster import gpu_pod, metric
from tests.docs.following import eventually, follow_page, patiently
from tests.docs.pages import DOCS, ROOT, blocks
from tests.faults.proxy import FaultyLink
from tests.monitoring.prometheus import DASHBOARD, Prometheus, filled_in, needs_prometheus

pytestmark = [pytest.mark.kubelet, needs_prometheus]

PAGE = DOCS / "tasks/teams.md"
GRANTED, USED, ACCOUNTED = blocks(DOCS / "tasks/monitoring.md", "promql")
GIB = 2**30
# By hand, from examples/teams and cards of 24 GiB.
GPUS_GRANTED = {"research": 0.75, "serving": 0.5, "analytics": 0.25}
MODEL = "Simulated 24576MiB"


def steady(text):
    """Without what differs from run to run: bars, the card chosen, measured use, lengths of time and spacing."""
    return re.sub(r"[█▒░]+|GPU-[-0-9a-f]+|\d+(?=/\d| used)|\b(\d+[hms])+\b", " ", text).split()


@pytest.fixture(scope="module")
def teams(open_cluster):
    settings = yaml.safe_load((ROOT / "examples/teams/settings.yaml").read_text())
    nodes = re.findall(r"--node (\S+)", blocks(PAGE, "sh")[0])
    with open_cluster(settings, nodes, kubelet=True, replicas=0) as cluster, FaultyLink(cluster.plane) as cluster.link:
        cluster.sandbox.configure(settings, nodes, replicas=2, api_url=cluster.link.url)
        cluster.prometheus = Prometheus(cluster.sandbox, "prometheus")
        cluster.overwriting = Prometheus(cluster.sandbox, "overwriting", honor_labels=False)
        cluster.sandbox.relay_usage()
        follow_page(cluster, PAGE, steady)
        yield cluster


def billed(prometheus, query, start, end):
    before = prometheus.by_namespace(query, start)
    return {name: hours - before.get(name, 0) for name, hours in prometheus.by_namespace(query, end).items()}


def gpus_granted(prometheus):
    return prometheus.by_namespace("namespace_model:gpuslice_gpus:granted")


def assert_granted_throughout(prometheus, start, end):
    hours = (end - start) / 3600
    bill = billed(prometheus, GRANTED, start, end)
    assert {name: bill[name] / hours for name in GPUS_GRANTED} == pytest.approx(GPUS_GRANTED, rel=1e-4)
    ((_, before),), ((_, after),) = prometheus.query(ACCOUNTED, start), prometheus.query(ACCOUNTED, end)
    assert after - before == pytest.approx(hours, rel=1e-4)


def test_the_page_asks_for_the_bill_as_the_manual_does():
    assert blocks(PAGE, "promql") == [GRANTED, USED]


@pytest.mark.parametrize("honor_labels", [True, False])
def test_the_bill_is_what_the_pods_were_granted_and_used(teams, honor_labels):
    prometheus = teams.prometheus if honor_labels else teams.overwriting

    def check():
        start, end = prometheus.next_evaluation(), prometheus.next_evaluation()
        assert_granted_throughout(prometheus, start, end)
        used = {name: hours * 3600 / (end - start) for name, hours in billed(prometheus, USED, start, end).items()}
        # Two use more of the memory than of the cores. The third uses 60 cores, as far as the machine keeps up.
        assert (used["serving"], used["analytics"]) == pytest.approx((0.375, 0.0625), rel=1e-4)
        assert used["research"] == pytest.approx(0.6, abs=0.15)
        assert {labels["model"] for labels, _ in prometheus.query(f"{GRANTED} or {USED}")} == {MODEL}
        assert bool(prometheus.query('{exported_namespace="research"}')) != honor_labels

    patiently(check)


def test_the_dashboards_panels_show_each_team(teams):
    patiently(lambda: check_dashboard(teams.prometheus, time.time() - 1))


def check_dashboard(prometheus, now):
    shown = {}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            found = prometheus.query(filled_in(target["expr"]), now)
            if "$namespace" in target["expr"]:
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                shown.setdefault(panel["title"], {}).update({legend.format(**labels): v for labels, v in found})

    def series(measure, unit=1, **values):
        return {f"{team} {measure}": value * unit for team, value in values.items()}

    assert shown.pop("Memory by namespace") == {
        **series("granted", GIB, research=12, serving=12, analytics=6),
        **series("used", GIB, research=6, serving=9, analytics=1.5),
        **series("quota", GIB, research=32, serving=24, analytics=8),
    }
    assert shown.pop("Cores by namespace") == {
        **series("granted", research=75, serving=25, analytics=0),
        "research used": pytest.approx(60, abs=15),
        "serving used": pytest.approx(10, abs=5),
        "analytics used": 0,
        "research quota": 100,
    }
    assert shown.pop("GPU-hours in this time range") == {
        **series(f"{MODEL} granted", **prometheus.by_namespace(GRANTED, now)),
        **series(f"{MODEL} used", **prometheus.by_namespace(USED, now)),
    }
    idle = shown.pop("Idle pods, longest 20")
    assert list(idle) == ["analytics/notebook"] and idle["analytics/notebook"] >= 5
    assert not shown


def test_replicas_that_lose_their_watches_report_nothing_and_the_gap_is_billed(teams):
    prometheus = teams.prometheus
    eventually(lambda: gpus_granted(prometheus), GPUS_GRANTED)
    start = prometheus.next_evaluation()
    teams.link.__exit__()
    try:
        eventually(lambda: prometheus.query("sum(gpuslice_ledger_current)"), [({}, 0)])
        assert [metric(each, "gpuslice_namespace_gpus_granted") for each in teams.sandbox.replicas] == [0, 0]
        eventually(lambda: gpus_granted(prometheus), {})
    finally:
        teams.link.__enter__()
    assert_granted_throughout(prometheus, start, prometheus.next_evaluation())


@pytest.mark.slow
def test_the_bill_holds_through_a_failover_and_restarts_and_ends_with_its_pod(teams):
    prometheus, sandbox = teams.prometheus, teams.sandbox
    sandbox.wait_until_ready()
    eventually(lambda: gpus_granted(prometheus), GPUS_GRANTED)
    start = prometheus.next_evaluation()

    sandbox.leader().stop()
    sandbox.wait_until_ready()
    teams.create(gpu_pod("brief", 6144))
    eventually(lambda: gpus_granted(prometheus), {**GPUS_GRANTED, "default": 0.25})
    teams.delete("brief")
    eventually(lambda: gpus_granted(prometheus), GPUS_GRANTED)
    gone = prometheus.next_evaluation()

    prometheus.process.kill()
    sandbox.stop_serve()
    prometheus.start()
    sandbox.start_serve()

    end = prometheus.next_evaluation()
    assert_granted_throughout(prometheus, start, end)
    assert 0 < billed(prometheus, GRANTED, start, gone)["default"] < 0.25 * (gone - start) / 3600
    assert billed(prometheus, GRANTED, gone, end)["default"] == pytest.approx(0)

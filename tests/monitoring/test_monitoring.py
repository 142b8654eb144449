"""The alerts and the dashboard ask only for what is exported, and the docs cover both."""

import json
import re
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import yaml
from prometheus_client import Counter, Gauge
from prometheus_client.parser import text_string_to_metric_families

from gpuslice.deviceplugin import metrics as plugin_metrics
from tests.cluster import gpu_pod, metric, wait_for
from tests.docs.pages import DOCS, ROOT, anchor_of, table_rows
from tests.monitoring.prometheus import ALERTS_FILE, DASHBOARD, GPU_HOURS_FILE, filled_in, needs_promtool, promtool

ALERTS = [rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]]
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
PLUGIN_COLLECTORS = [each for each in vars(plugin_metrics).values() if isinstance(each, Counter | Gauge)]
# Added by the scrape.
TARGET_LABELS = {"instance", "node"}


@pytest.fixture(scope="module")
def families(use_cluster):
    """The metric families of a real `serve` that has placed a pod and held one back, and the plugin's."""
    shape = {"gpus": 1, "model": "T4", "memoryMiB": 16384, "cpu": 8, "memory": "32Gi", "maxNodes": 1}
    installed = use_cluster({"pools": [{"name": "t4", "nodeSelector": {"pool": "t4"}, **shape}]})
    hard = {"limits.nvidia.com/gpumem": "2048", "limits.nvidia.com/gpucores": "100"}
    installed.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu"}, "spec": {"hard": hard}})
    wait_for(partial(metric, installed.sandbox.replicas[0], "gpuslice_namespace_cores_quota"), "the quota to be seen")
    installed.create(gpu_pod("tenant", 1024))
    installed.wait_placed("tenant")
    installed.create(gpu_pod("over-quota", 2048))
    for gauge in ("gpuslice_namespace_gpus_granted", "gpuslice_over_quota_pods"):
        wait_for(partial(metric, installed.sandbox.replicas[0], gauge), gauge)
    url = f"{installed.sandbox.replicas[0].status_url}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        served = list(text_string_to_metric_families(reply.read().decode()))
    return served + [family for collector in PLUGIN_COLLECTORS for family in collector.collect()]


def name_of(family):
    return family.name + ("_total" if family.type == "counter" else "")


@pytest.fixture(scope="module")
def exported(families):
    """Metric -> label -> its values."""
    # A series for a card or a container exists only on a node that has one.
    found = {name_of(each.describe()[0]): {label: set() for label in each._labelnames} for each in PLUGIN_COLLECTORS}
    for sample in (sample for family in families for sample in family.samples):
        labels = found.setdefault(sample.name, {})
        for label, value in sample.labels.items():
            labels.setdefault(label, set()).add(value)
    return {name: labels for name, labels in found.items() if re.fullmatch(r"gpuslice_\w+(?<!_created)", name)}


def unknown_in(expression, text, exported):
    """What the expression, or the text that shows its result, names and nothing exports."""
    metrics = re.findall(r"gpuslice_\w+", expression)
    assert metrics
    if missing := [name for name in metrics if name not in exported]:
        return missing
    grouped = [label for labels in re.findall(r"by \(([^)]*)\)", expression) for label in labels.split(", ")]
    shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text)
    available = TARGET_LABELS.union(*(exported[name] for name in metrics))
    missing = [label for label in (*grouped, *shown) if label not in available]
    missing += [label for label in shown if grouped and label not in grouped]
    for name, label, value in re.findall(r'(gpuslice_\w+)\{(\w+)="([^"]*)"', expression):
        missing += [] if value in exported[name].get(label, ()) else [f"{label}={value}"]
    return missing


def test_every_metric_label_and_value_is_really_exported(exported):
    uses = [(rule["expr"], json.dumps(rule["annotations"])) for rule in ALERTS]
    uses += [(t["expr"], t.get("legendFormat", "")) for panel in DASHBOARD["panels"] for t in panel.get("targets", ())]
    uses += [(variable["query"], "") for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    # test_teams.py runs the queries of recorded series, which have a colon in their names.
    uses = [(expression, text) for expression, text in uses if ":gpuslice_" not in expression]
    assert {expression: found for expression, text in uses if (found := unknown_in(expression, text, exported))} == {}


def test_that_check_can_fail(exported):
    assert unknown_in("gpuslice_redy == 0", "", exported) == ["gpuslice_redy"]
    assert unknown_in("max by (card) (gpuslice_card_pods)", "{{ $labels.uuid }}", exported) == ["card", "uuid"]
    assert unknown_in('gpuslice_admission_reviews_total{outcome="failed"}', "", exported) == ["outcome=failed"]


def test_the_docs_list_exactly_the_exported_metrics_with_their_types_and_labels(families, exported):
    types = {name_of(family): family.type for family in families}
    histograms_once = {re.sub(r"(?<=_seconds)_(bucket|count|sum)$", "", name): name for name in exported}
    real = [(name, types[name], set(exported[series]) - {"le"}) for name, series in histograms_once.items()]

    rows = table_rows(DOCS / "reference/metrics.md", "Metric")
    documented = [(row["Metric"].strip("`"), row["Type"], set(re.findall(r"\w+", row["Labels"]))) for row in rows]

    assert sorted(documented) == sorted(real)


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_an_alert_says_what_to_do_and_links_to_a_section(rule):
    assert rule["labels"]["severity"] in ("critical", "warning", "info")
    assert rule["annotations"]["summary"] and rule["annotations"]["description"]
    page, _, anchor = rule["annotations"]["runbook"].partition("#")
    sections = re.split(r"^#+ ", (ROOT / page).read_text(), flags=re.M)
    section = next(each for each in sections if anchor_of(each.partition("\n")[0]) == anchor)
    assert rule["alert"] in section


@pytest.mark.parametrize("file", [ALERTS_FILE, GPU_HOURS_FILE], ids=lambda file: file.name)
def test_the_chart_ships_the_same_rules(file):
    assert file.read_text() == (ROOT / "manifests/chart/files" / file.name).read_text()


def test_dashboard_panels_do_not_overlap():
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) == 23


@needs_promtool
def test_prometheus_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"query_{number}", "expr": filled_in(query)} for number, query in enumerate(QUERIES)]
    (file := tmp_path / "queries.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", ALERTS_FILE, GPU_HOURS_FILE, file)


@needs_promtool
def test_each_alert_fires_on_its_fault_and_none_on_a_healthy_install(tmp_path):
    # Every value as text, or 0x50 would be a hexadecimal number.
    cases = yaml.load((Path(__file__).parent / "series.yaml").read_text(), yaml.BaseLoader)
    assert set(cases["faults"]) == {rule["alert"] for rule in ALERTS}

    def scenario(changed, firing):
        series = [{"series": name, "values": values} for name, values in {**cases["healthy"], **changed}.items()]
        question = 'count by (alertname) (ALERTS{alertstate="firing"}) > bool 0'
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in firing]
        check = {"expr": question, "eval_time": "45m", "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    scenarios = [scenario({}, []), *(scenario(changed, [alert]) for alert, changed in cases["faults"].items())]
    (file := tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS_FILE)], "tests": scenarios}))
    promtool("test", "rules", file)

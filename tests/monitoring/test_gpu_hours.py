"""The recording rules give the GPU-hours that were worked out by hand, on series in promtool's notation.

`2x59` is 60 samples of 2, and `_x60` is 60 missing ones. Unless a test says otherwise they are a minute apart.
"""

import json

import pytest

from tests.monitoring.prometheus import GPU_HOURS_FILE, needs_promtool, promtool

pytestmark = needs_promtool

GRANTED = "sum_over_time(namespace_model:gpuslice_gpu_hours:granted[1w])"
USED = "sum_over_time(namespace_model:gpuslice_gpu_hours:used[1w])"
ACCOUNTED = "sum_over_time(cluster:gpuslice_accounted:hours[1w])"
ML = '{namespace="ml",model="T4"}'
ALWAYS = "x9999"
CARD = {'gpuslice_card_memory_capacity_bytes{instance="a",uuid="0",model="T4"}': f"1000{ALWAYS}"}


@pytest.fixture
def check(tmp_path):
    """Asserts each query's result, by labels, three hours in."""

    def run(series, expected, scrape="1m", evaluation="1m"):
        checks = [
            {
                "expr": f"round({query}, 0.001)",
                "eval_time": "3h",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
            }
            for query, samples in expected.items()
        ]
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        test = {"interval": scrape, "input_series": inputs, "promql_expr_test": checks}
        file = tmp_path / "test.yaml"
        file.write_text(
            json.dumps({"rule_files": [str(GPU_HOURS_FILE)], "evaluation_interval": evaluation, "tests": [test]})
        )
        promtool("test", "rules", file)

    return run


def replica(name, gpus, current=f"1{ALWAYS}", labels='namespace="ml",model="T4"'):
    return {
        f'gpuslice_ledger_current{{instance="{name}"}}': current,
        f'gpuslice_namespace_gpus_granted{{instance="{name}",{labels}}}': gpus,
    }


def container(memory, cores, labels='namespace="ml",pod="p",container="c"', uuid="0"):
    values = {"memory_used_bytes": memory, "cores_used": cores}
    return {f'gpuslice_container_{name}{{{labels},uuid="{uuid}"}}': each for name, each in values.items() if each}


def measured(*containers):
    """A card of 1000 bytes that is granted whole, with these containers on it."""
    return replica("a", f"1{ALWAYS}") | CARD | {name: values for each in containers for name, values in each.items()}


def test_two_replicas_count_once(check):
    check(replica("a", f"2{ALWAYS}") | replica("b", f"2{ALWAYS}"), {GRANTED: {ML: 6}, ACCOUNTED: {"{}": 3}})


@pytest.mark.parametrize("evaluation", ["15s", "1m", "10m"])
@pytest.mark.parametrize("scrape_seconds", [15, 240])
def test_a_pod_pays_for_the_hour_that_it_lived_at_any_interval(check, scrape_seconds, evaluation):
    hour = 3600 // scrape_seconds

    def second_hour(value):
        return f"_x{hour} {value}x{hour - 1} stale"

    series = replica("a", second_hour(0.5)) | CARD | container(second_hour(200), second_hour(10))
    check(series, {GRANTED: {ML: 0.5}, USED: {ML: 0.2}}, f"{scrape_seconds}s", evaluation)


def test_namespaces_and_models_are_kept_apart(check):
    series = replica("a", "1x60 3x59 stale")
    series |= replica("a", f"0.25{ALWAYS}", labels='namespace="ml",model="H100"')
    series |= replica("a", "_x150 4x14 stale", labels='namespace="web",model="T4"')
    check(series, {GRANTED: {ML: 4, '{namespace="ml",model="H100"}': 0.75, '{namespace="web",model="T4"}': 1}})


def test_replicas_that_are_scraped_in_turn_do_not_lengthen_a_pods_life(check):
    """The pod lives for six minutes, and each replica goes on showing it until its next scrape."""
    first = replica("a", "_x10 1 _ 1 _ 1 _ stale", current=" ".join(["1 _"] * 91))
    second = replica("b", "_x11 1 _ 1 _ 1 _ stale", current=" ".join(["_ 1"] * 91))
    check(first | second, {GRANTED: {ML: 0.1}})


def test_a_failover_to_a_replica_of_another_name_loses_nothing(check):
    check(replica("a", "2x70 stale", "1x70 stale") | replica("b", "_x65 2x200", "_x65 1x200"), {GRANTED: {ML: 6}})


@pytest.mark.parametrize("wrong", [0.5, 9])
@pytest.mark.parametrize(("good", "bad"), ["ab", "ba"])
def test_a_replica_that_is_not_current_is_not_believed(check, good, bad, wrong):
    check(replica(good, f"2{ALWAYS}") | replica(bad, f"{wrong}{ALWAYS}", f"0{ALWAYS}"), {GRANTED: {ML: 6}})


@pytest.mark.parametrize("gap", ["stale _x39", "_x40", "0x39"], ids=["down", "not scraped", "not current"])
def test_a_gap_of_forty_minutes_is_billed(check, gap):
    series = replica("a", "2x60 stale _x39 2x99" if gap != "_x40" else "2x60 _x40 2x99", f"1x60 {gap} 1x99")
    check(series | CARD | container(f"500{ALWAYS}", f"0{ALWAYS}"), {GRANTED: {ML: 6}, USED: {ML: 1.5}})


def test_a_gap_of_over_an_hour_is_not_billed_and_shows(check):
    series = replica("a", "2x60 stale _x88 2x99", "1x60 stale _x88 1x99")
    check(series, {GRANTED: {ML: 3}, ACCOUNTED: {"{}": 1.5}})


def test_use_is_the_larger_of_memory_and_cores_for_each_pod_and_card(check):
    series = measured(
        # Its two containers come to 0.3 of the memory and 0.4 of the cores.
        container(f"200{ALWAYS}", f"10{ALWAYS}", 'namespace="ml",pod="p",container="one"'),
        container(f"100{ALWAYS}", f"30{ALWAYS}", 'namespace="ml",pod="p",container="two"'),
        container(f"250{ALWAYS}", f"0{ALWAYS}", 'namespace="ml",pod="idle",container="c"'),
        # Headroom lets a pod use more than can be granted. It still has one card.
        container(f"4100{ALWAYS}", f"0{ALWAYS}", 'namespace="ml",pod="p",container="one"', uuid="1"),
        {'gpuslice_card_memory_capacity_bytes{uuid="1",model="H100"}': f"4000{ALWAYS}"},
    )
    check(series, {USED: {ML: 1.95, '{namespace="ml",model="H100"}': 3}})


@pytest.mark.parametrize(("memory", "cores"), [(None, None), (f"500{ALWAYS}", None), (None, f"50{ALWAYS}")])
def test_use_that_is_unknown_is_absent(check, memory, cores):
    check(measured(container(memory, cores)), {GRANTED: {ML: 3}, USED: {}})


def test_use_that_is_known_to_be_nothing_is_zero(check):
    check(measured(container(f"0{ALWAYS}", f"0{ALWAYS}")), {USED: {ML: 0}})


def test_a_plugin_that_is_scraped_twice_and_a_card_with_two_names_count_once(check):
    twice = (container(f"500{ALWAYS}", f"0{ALWAYS}", f'job="{j}",namespace="ml",pod="p",container="c"') for j in "xy")
    renamed = {'gpuslice_card_memory_capacity_bytes{instance="b",uuid="0",model="Tesla T4"}': f"1000{ALWAYS}"}
    check(measured(*twice, renamed), {f"sum({USED})": {"{}": 1.5}})


def test_the_tenant_is_billed_where_the_scrape_overwrites_its_labels(check):
    target = 'namespace="gpuslice-system",pod="gpuslice-1",container="gpuslice",exported_namespace="ml"'
    series = replica("a", f"2{ALWAYS}", labels=f'{target},model="T4"') | CARD
    series |= container(f"100{ALWAYS}", f"0{ALWAYS}", f'{target},exported_pod="p",exported_container="one"')
    series |= container(f"200{ALWAYS}", f"0{ALWAYS}", f'{target},exported_pod="p",exported_container="two"')
    series |= container(f"0{ALWAYS}", f"40{ALWAYS}", f'{target},exported_pod="q",exported_container="one"')
    check(series, {GRANTED: {ML: 6}, USED: {ML: 2.1}})

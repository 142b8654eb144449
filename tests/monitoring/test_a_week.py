"""Plays a week of pods, scrapes and outages through the rules, and holds the bill against the pods' true lives."""

import json
import random
from collections import Counter
from typing import NamedTuple

import pytest

from tests.monitoring.prometheus import GPU_HOURS_FILE, needs_promtool, promtool

pytestmark = [needs_promtool, pytest.mark.slow]

HOUR, DAY, WEEK = 3600, 86400, 7 * 86400
# Each target is scraped at every other tick.
TICK = 15
TOLERANCE = 0.01
CARD_BYTES = 1000
# By replica: when it is scraped, and the spans in which it is down. Both are down for 20 minutes on the fifth day.
REPLICAS = {
    "a": (0, [(2 * DAY, 2 * DAY + 3 * HOUR), (4 * DAY, 4 * DAY + 1200)]),
    "b": (1, [(3 * DAY, 3 * DAY + 600), (4 * DAY - 60, 4 * DAY + 1300)]),
}
LISTING_SECONDS = 60


class Life(NamedTuple):
    namespace: str
    pod: str
    start: float
    end: float
    gpus: float
    memory_used: float
    cores_used: float


def lives():
    chance = random.Random(1)
    yield Life("serving", "chat", 0, WEEK + 1, 0.5, 0.375, 0.1)
    yield Life("research", "train", 1.3 * DAY, 4.6 * DAY, 0.75, 0.25, 0.6)
    for day in range(5):
        yield Life("analytics", "notebook", day * DAY + 9.01 * HOUR, day * DAY + 17.3 * HOUR, 0.25, 0.0625, 0)
    # Three queues of jobs that last about as long as the intervals.
    for queue in range(3):
        now = 0
        while (start := now + chance.uniform(30, 120)) < WEEK - 300:
            yield Life("ci", f"job-{queue}", start, now := start + chance.uniform(20, 200), 0.25, 0.1, 0.2)


def scraped(values, phase):
    """In promtool's notation, what Prometheus stores of a series that has these values, or None, at each tick."""
    words, present = [], False
    for tick, value in enumerate(values):
        if tick % 2 != phase:
            words.append("_")
        else:
            words.append(str(value) if value is not None else "stale" if present else "_")
            present = value is not None
    return " ".join(words)


def series_of(pods):
    ticks, true = range(WEEK // TICK + 1), {}
    for life in pods:
        share = f'namespace="{life.namespace}",pod="{life.pod}",container="c",uuid="0"'
        for name, value in {
            f'gpuslice_namespace_gpus_granted{{namespace="{life.namespace}",model="T4"': life.gpus,
            f"gpuslice_container_memory_used_bytes{{{share}": life.memory_used * CARD_BYTES,
            f"gpuslice_container_cores_used{{{share}": life.cores_used * 100,
        }.items():
            values = true.setdefault(name, [None] * len(ticks))
            for tick in ticks[-int(-life.start // TICK) : -int(-life.end // TICK)]:
                values[tick] = (values[tick] or 0) + value
    yield from ((f"{name}}}", scraped(values, 0)) for name, values in true.items() if "container" in name)
    for replica, (phase, outages) in REPLICAS.items():
        up = [not any(start <= tick * TICK < end for start, end in outages) for tick in ticks]
        current = [not any(start <= tick * TICK < end + LISTING_SECONDS for start, end in outages) for tick in ticks]
        reported = {
            name: [value if known else None for value, known in zip(values, current, strict=True)]
            for name, values in true.items()
            if "container" not in name
        }
        reported['gpuslice_ledger_current{job=""'] = [int(c) if u else None for c, u in zip(current, up, strict=True)]
        reported['gpuslice_card_memory_capacity_bytes{uuid="0",model="T4"'] = [CARD_BYTES if u else None for u in up]
        yield from ((f'{name},instance="{replica}"}}', scraped(values, phase)) for name, values in reported.items())


def test_each_namespaces_bill_is_within_a_percent(tmp_path):
    pods, hours = list(lives()), Counter()
    for life in pods:
        lived = (min(life.end, WEEK) - life.start) / HOUR
        hours["granted", life.namespace] += lived * life.gpus
        hours["used", life.namespace] += lived * max(life.memory_used, life.cores_used)

    def check(measure, namespace):
        bill = f'sum(sum_over_time(namespace_model:gpuslice_gpu_hours:{measure}{{namespace="{namespace}"}}[1w]))'
        expected = hours[measure, namespace]
        # It yields the bill if that is wrong or absent, so that a failure shows it.
        wrong = f"({bill} or vector(0)) unless abs({bill} / {expected} - 1) < {TOLERANCE}"
        return {"expr": wrong, "eval_time": "1w", "exp_samples": []}

    inputs = [{"series": name, "values": values} for name, values in series_of(pods)]
    test = {"interval": f"{TICK}s", "input_series": inputs, "promql_expr_test": [check(*key) for key in hours]}
    # promtool's queries load at most 10,000 samples, which is less than a week of minutes.
    content = {"rule_files": [str(GPU_HOURS_FILE)], "evaluation_interval": "70s", "tests": [test]}
    (file := tmp_path / "test.yaml").write_text(json.dumps(content))
    promtool("test", "rules", file)

"""The page on vLLM, followed on a real cluster."""

import yaml

from tests.cluster import wait_for
from tests.docs.pages import DOCS, NODES, blocks

PAGE = DOCS / "tasks" / "vllm.md"


def test_its_servers_share_a_card_and_draw_a_warning_only_without_their_fraction(use_cluster):
    cluster = use_cluster(nodes=NODES)
    workload, by_percentage = map(yaml.safe_load, blocks(PAGE, "yaml"))
    template = workload["spec"]["template"]
    (server,) = template["spec"]["containers"]

    def warnings(*flags):
        return cluster.kubectl("apply", "-f-", *flags, stdin=workload).stderr

    assert warnings() == ""
    wait_for(lambda: len(cluster.placed()) == 2, "both replicas")
    assert {pod["spec"]["nodeName"] for pod in cluster.placed()} == {"gpu-2"}

    fraction = server["args"].pop()
    (shown,) = blocks(PAGE, "text")
    assert shown in warnings("--dry-run=server")
    assert fraction in shown

    server.update(by_percentage)
    del template["metadata"]["annotations"]
    assert "vLLM" not in warnings("--dry-run=server")

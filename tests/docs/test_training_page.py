"""The page on distributed training, on the real controllers and scheduler. No container runs."""

import re

import yaml

from tests.docs.following import follow_page
from tests.docs.pages import DOCS, ROOT, blocks

PAGE = DOCS / "tasks/training.md"
EXAMPLES = ROOT / "examples/training"


def steady(text):
    """Without the names that a Job gives its pods, and spacing."""
    return re.sub(r"-\d-\w{5}\b", "", text).split()


def test_its_commands_print_what_it_shows(use_cluster):
    settings = yaml.safe_load((EXAMPLES / "settings.yaml").read_text())
    cluster = use_cluster(settings, re.findall(r"--node (\S+)", blocks(PAGE, "sh")[0]))

    try:
        follow_page(cluster, PAGE, steady)
    finally:
        others = ("service/resnet", "service/bert", "service/urgent", "priorityclass/deadline")
        cluster.kubectl("delete", "--ignore-not-found", *others)

    assert cluster.pod("small")["spec"]["nodeName"]
    cluster.assert_not_overbooked()

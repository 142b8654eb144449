"""What `gpuslice check` may say of a manifest when it knows no cluster."""

import pytest

from gpuslice.core.settings.install import Settings
from tests.builders import CORES, COUNT, MEMORY
from tests.cluster import gpu_pod
from tests.webhook.objects import manifest
from webhook.offline import check_manifest, offline_context


def findings(obj):
    outcome = check_manifest(obj, offline_context(Settings(), ()), "default")
    return [finding.message for finding in outcome.problems + outcome.warnings] if outcome else []


@pytest.mark.parametrize("name", [COUNT, "nvidia.com/mig-3g.20gb", "nvidia.com/gpu.shared"])
def test_it_does_not_claim_that_no_node_offers_what_nvidias_plugin_may(name):
    assert findings(gpu_pod("p", {name: 1})) == []


@pytest.mark.parametrize(
    ("name", "instead"), [(MEMORY, "requests.gpuslice.io/total-memory"), (CORES, f"requests.{CORES}")]
)
def test_a_quota_that_only_hami_read_is_given_a_key_that_kubernetes_reads(name, instead):
    (said,) = findings(manifest("v1", "ResourceQuota", {"hard": {f"limits.{name}": 3000, "limits.cpu": 4}}))

    assert f"caps nothing; write {instead}" in said
    assert findings(manifest("v1", "ResourceQuota", {"hard": {instead: "3000Mi" if name == MEMORY else 300}})) == []

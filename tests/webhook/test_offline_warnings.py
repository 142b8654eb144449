"""What `gpuslice check` may say of a manifest when it knows no cluster."""

import pytest

from gpuslice.core.settings.install import Settings
from tests.builders import COUNT
from tests.cluster import gpu_pod
from webhook.offline import check_manifest, offline_context


def findings(obj):
    outcome = check_manifest(obj, offline_context(Settings(), ()), "default")
    return [finding.message for finding in outcome.problems + outcome.warnings] if outcome else []


@pytest.mark.parametrize("name", [COUNT, "nvidia.com/mig-3g.20gb", "nvidia.com/gpu.shared"])
def test_it_does_not_claim_that_no_node_offers_what_nvidias_plugin_may(name):
    assert findings(gpu_pod("p", {name: 1})) == []

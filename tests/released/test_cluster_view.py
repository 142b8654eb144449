"""A program's own ClusterView, with the four methods of release 907fd4d, still works with the webhook."""

import pytest

from gpuslice.core.cluster_view import ClusterView, Preview
from gpuslice.core.names import Install
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.install import Settings
from tests.webhook.objects import deployment, manifest
from tests.webhook.reviews import warnings
from webhook.context import Context
from webhook.templates.template import PodTemplate
from webhook.validation.previews import preview_lines


class FourMethods:
    def largest_card_mib(self, spec, request):
        return 16000

    def never_fits(self, request):
        return None

    def advertises(self, resource):
        return True

    def preview(self, spec, request, replicas=1):
        return Preview(None, {}, "the program's own answer", 0)


class Subclass(FourMethods, ClusterView):
    pass


@pytest.mark.parametrize("view", [FourMethods(), Subclass()])
def test_it_answers_for_pods_and_workloads(view):
    workload = deployment({"nvidia.com/gpumem": 4000, "rdma/hca": 1}, annotations={"gpuslice.io/use-models": "T4"})
    template = workload["spec"]["template"]
    spec = template["spec"]
    spec["containers"][0]["command"] = ["vllm", "serve"]
    pod = manifest("v1", "Pod", spec, **template["metadata"])
    context = Context(Settings(), view, Install())

    for obj in (pod, workload, {**workload, "kind": "DaemonSet"}):
        assert "would wait: the program's own answer" in warnings(obj, context, dry_run=True)
    request = read_request(spec, {}, context.settings).request
    assert "the program's own answer" in preview_lines([(PodTemplate(spec, {}), request)], view)[0]

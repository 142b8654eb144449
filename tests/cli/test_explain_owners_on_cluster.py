"""Whoever creates a pod writes its owner references, and `explain` follows them with the operator's permissions."""

import pytest

from gpuslice.cli.explain.rollouts import _owners
from gpuslice.kube.client import connect


@pytest.mark.parametrize(("api_version", "kind"), [("v1", "Pods?"), ("apps/v1?", "Deployment")])
async def test_an_owner_reference_cannot_send_explain_to_another_path(control_plane, api_version, kind):
    owner = {"apiVersion": api_version, "kind": kind, "name": "x", "uid": "x", "controller": True}
    async with connect(control_plane.kubeconfig) as kube:
        assert await _owners(kube, {"metadata": {"namespace": "default", "ownerReferences": [owner]}}) == []

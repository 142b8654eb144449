"""Checks that the device plugin and kube-scheduler match the settings ConfigMap. admission.py checks `serve`."""

from collections.abc import AsyncIterator

import yaml

from gpuslice.cli.doctor.cluster_state import ClusterState
from gpuslice.cli.doctor.diagnosis import Diagnosis
from gpuslice.core.errors import listed
from gpuslice.core.rawjson import mapping, sequence


async def check_settings(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    if survey.settings_error:
        problem = f"No component could start again: {survey.settings_error}.".replace("?.", "?")
        yield Diagnosis("settings-unusable", problem, f"Correct the chart's `settings` value. {survey.restore}")
        return
    install, settings = survey.install, survey.settings
    expected = settings.plugin_digest
    for name, node in survey.ledger.nodes.items():
        digest = node.info.offer.inventory.settings_digest if node.info.offer else ""
        if digest not in ("", expected):
            problem = f"The device plugin runs with settings {digest}, and the ConfigMap now holds {expected}."
            fix = f"Unless an upgrade is rolling, run `{survey.kubectl} rollout restart ds/{install.device_plugin}`."
            yield Diagnosis("settings-differ", problem, fix, (name,))

    config_map = await survey.own_object("v1", "configmaps", install.scheduler)
    try:
        configuration = yaml.safe_load(mapping(config_map, "data").get("kube-scheduler.yaml", ""))
    except yaml.YAMLError:
        configuration = None
    extenders = sequence(configuration, "extenders")
    present = {str(mapping(profile).get("schedulerName")) for profile in sequence(configuration, "profiles")}
    present |= {str(mapping(r).get("name")) for extender in extenders for r in sequence(extender, "managedResources")}
    wanted = settings.our_schedulers | settings.managed_resources
    differences = {"lacks": wanted - present, "still has": present - wanted}
    if words := [f"{verb} {listed(sorted(found))}" for verb, found in differences.items() if found]:
        problem = f"kube-scheduler's configuration, ConfigMap {install.scheduler}, {' and '.join(words)}."
        yield Diagnosis("settings-differ", problem, f"Change settings through the chart only. {survey.restore}")

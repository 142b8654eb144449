"""Creates a trial pod on a node, waits for it, and deletes it."""

import asyncio
import copy
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from allocator.state.predicates import REQUIRED
from gpuslice.cli.inspection.installs import NotInstalled
from gpuslice.cli.inspection.pod_state import event_time, list_events
from gpuslice.cli.verify.judging import judge_pod, judge_unfinished
from gpuslice.cli.verify.result import NodeResult
from gpuslice.core import names
from gpuslice.core.errors import RUN_DOCTOR
from gpuslice.core.inventory import DRIVER_LIMIT
from gpuslice.core.names import Install
from gpuslice.core.objects import Pod
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import KubeError, NotFound, Refused, StoppedByWebhook, Throttled
from gpuslice.kube.paths import object_path, pod_path

_POLL_SECONDS = 0.5
# kube-scheduler and kubelet both retry, so a refusal counts only once it has lasted.
_REFUSED_SECONDS = 15.0


def trial_pod(template: Json, settings: Settings, node: str, memory_mib: int) -> Json:
    """Builds a pod from the chart's PodTemplate that asks for `memory_mib` on this node."""
    pod: Json = copy.deepcopy(template)
    dialect = next(
        (d for d in settings.served_dialects if d.base == settings.device_plugin), settings.served_dialects[0]
    )
    limits = {dialect.resources["memory"]: str(-(-memory_mib // dialect.memory_unit_mib))}
    if dialect.base == "tencent":
        limits[dialect.resources["cores"]] = "1"
    pod["spec"]["containers"][0].setdefault("resources", {}).setdefault("limits", {}).update(limits)
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    pod["spec"]["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [on_node]}}}
    return pod


@dataclass(frozen=True)
class Trials:
    """Runs the trial pods of one `gpuslice verify`. They carry `run_id` in the label gpuslice.io/verify."""

    kube: Kube
    install: Install
    settings: Settings
    template: Json
    timeout_seconds: float
    run_id: str

    @classmethod
    async def prepare(
        cls, kube: Kube, install: Install, settings: Settings, runtime_class: str | None, timeout_seconds: float
    ) -> "Trials":
        found = await kube.find(object_path("v1", "podtemplates", install.verify, install.namespace))
        if found is None:
            raise NotInstalled(f"PodTemplate {install.namespace}/{install.verify} is missing; upgrade the chart")
        run_id, spec = secrets.token_hex(4), found["template"]["spec"]
        if wanted := settings.admission.required_runtime_class if runtime_class is None else runtime_class:
            spec["runtimeClassName"] = wanted
        # Should this command be killed, kubelet still ends the pod, which frees its share.
        spec["activeDeadlineSeconds"] = int(timeout_seconds) + 60
        metadata = {**found["template"].get("metadata", {}), "generateName": f"{install.verify}-"}
        metadata["labels"] = {**metadata.get("labels", {}), names.VERIFY: run_id}
        return cls(kube, install, settings, {"metadata": metadata, "spec": spec}, timeout_seconds, run_id)

    async def run(self, node: str, memory_mib: int, enforces: Collection[str] = (), *, mig: bool = False) -> NodeResult:
        wanted = trial_pod(self.template, self.settings, node, memory_mib)
        if mig:
            wanted["metadata"].setdefault("annotations", {})[names.MIG] = "require"
        if DRIVER_LIMIT in enforces:
            # Only there, because with no such limit the pod would take more than its share.
            variable = {"name": names.TRY_DRIVER_LIMIT_ENV, "value": "1"}
            wanted["spec"]["containers"][0].setdefault("env", []).append(variable)
        try:
            pod = await self.kube.create(pod_path(self.install.namespace), wanted)
        except StoppedByWebhook as error:
            return NodeResult("failed", f"admission refused the pod: {error}", RUN_DOCTOR)
        except Throttled:
            raise
        except Refused as error:
            return NodeResult("skipped", f"the pod cannot be created: {error}", "Correct what that message names.")
        path = pod_path(self.install.namespace, pod["metadata"]["name"])
        try:
            if pod["spec"]["schedulerName"] not in self.settings.our_schedulers:
                return NodeResult("failed", "the webhook did not send the pod to our scheduler", RUN_DOCTOR)
            return await self._outcome(path, enforces)
        except NotFound:
            return NodeResult("skipped", "the pod was deleted or evicted before it had ended", "Verify it again.")
        finally:
            # `clean_up` tries again, and reports a failure.
            with suppress(KubeError):
                await self.kube.delete(path)

    async def clean_up(self) -> None:
        """Deletes this run's pods by their label, which also finds one whose creation was cut short."""
        await self.kube.delete(
            pod_path(self.install.namespace), params={"labelSelector": f"{names.VERIFY}={self.run_id}"}
        )

    async def _outcome(self, path: str, enforces: Collection[str]) -> NodeResult:
        started = unrefused_at = time.monotonic()
        while (result := judge_pod(pod := await self.kube.get(path), enforces)) is None:
            result, refused = judge_unfinished(pod)
            now = time.monotonic()
            unrefused_at = unrefused_at if refused else now
            if now - started > self.timeout_seconds or now - unrefused_at > _REFUSED_SECONDS:
                return result if refused else await self._with_last_failure(result, pod)
            await asyncio.sleep(_POLL_SECONDS)
        return result

    async def _with_last_failure(self, result: NodeResult, pod: Pod) -> NodeResult:
        """Adds the pod's latest failure Event, the only sign of some causes, such as a missing runtime handler."""
        selector = f"involvedObject.uid={pod['metadata']['uid']},type=Warning"
        events = await list_events(self.kube, self.install.namespace, selector)
        if failures := [event for event in events if event.get("reason", "").startswith("Failed")]:
            last = max(failures, key=event_time)
            return replace(result, detail=f"{result.detail}: {last['message']}", fix="Correct what that message names.")
        return result

"""Checks, with dry-run pods, that the API server reaches the webhook and that GPU pods get our scheduler."""

import re
from collections.abc import AsyncIterator

from certs.identity import CA_FILE
from certs.injection import parse_bundle, trusted_by
from gpuslice.cli.doctor.cluster_state import NEW_SANDBOX, ClusterState
from gpuslice.cli.doctor.diagnosis import CannotCheck, Diagnosis
from gpuslice.cli.inspection.installs import ADMISSION_API
from gpuslice.cli.inspection.invocation import unless_refused
from gpuslice.core import names
from gpuslice.core.errors import listed
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.request.parse import read_request
from gpuslice.core.settings.dialects import Dialect
from gpuslice.core.settings.install import Settings
from gpuslice.kube.errors import KubeError
from gpuslice.kube.paths import object_path, pod_path

_KINDS = ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
_FAILED_CALL = re.compile(r'failed calling webhook "([^"]+)": (?:failed to call webhook: )?(.*?)(?: \(\d+\))?$', re.S)
_DENIAL = re.compile(r'admission webhook "([^"]+)" denied the request: (.*?)(?: \(\d+\))?$', re.S)
_BLOCKED = re.compile("deadline exceeded|Timeout|i/o timeout|handshake timeout|no route|Address is not allowed")
_OTHER_SETTINGS = re.compile(r"runs with settings (\w+)")
_OTHER_SCHEDULER = re.compile(r"schedulerName: '([^']+)'")
# Longer than the hooks' own timeouts together, so that it is the API server that says what failed.
_PROBE_SECONDS = 70


async def check_admission(survey: ClusterState) -> AsyncIterator[Diagnosis]:
    name = survey.install.webhook_configuration
    hooks, missing = [], []
    for kind in _KINDS:
        configuration = await survey.kube.find(object_path(ADMISSION_API, f"{kind.lower()}s", name))
        hooks += sequence(configuration, "webhooks")
        missing += [] if sequence(configuration, "webhooks") else [kind]
    if missing:
        problem = f"{' and '.join(missing)} {name} is missing or empty, so GPU pods are not routed and checked."
        yield Diagnosis("webhook-missing", problem, survey.restore)
        return

    # A hook that fails open would hide this from the probes.
    everywhere = frozenset.intersection(*map(trusted_by, hooks))
    if not everywhere and any(map(trusted_by, hooks)):
        usual = max(map(trusted_by, hooks), key=lambda bundle: sum(trusted_by(hook) == bundle for hook in hooks))
        odd = [hook["name"] for hook in hooks if not trusted_by(hook) & usual]
        yield _ca_mismatch(survey, f"the hooks do not all trust the same CA ({listed(odd)})")
        return
    for dialect in survey.settings.served_dialects:
        if diagnosis := await _probe(survey, dialect, hooks):
            yield diagnosis
            return


async def _probe(survey: ClusterState, dialect: Dialect, hooks: list[Json]) -> Diagnosis | None:
    settings, resource = survey.settings, dialect.resources["memory"]
    path = pod_path(survey.install.namespace)
    try:
        pod = await survey.kube.create(path, _probe_pod(dialect, settings), {"dryRun": "All"}, timeout=_PROBE_SECONDS)
    except KubeError as error:
        return _from_refusal(survey, error)
    scheduler = pod["spec"]["schedulerName"]
    limits = mapping(pod["spec"]["containers"][0], "resources", "limits")
    if scheduler in settings.our_schedulers and names.TOTAL_MEMORY in limits:
        return None
    if scheduler not in ("default-scheduler", *settings.our_schedulers):
        return _taken_by_another_webhook(scheduler)

    if await _secret_is_untrusted(survey, hooks):
        return _ca_mismatch(survey, f"its CA bundle lacks the CA in Secret {survey.install.certificate_secret}")
    conditions = [condition["expression"] for condition in sequence(hooks[0], "matchConditions")]
    if conditions and not any(resource in expression for expression in conditions):
        problem = f"The webhook configurations were rendered from other settings: they do not match {resource}."
        return Diagnosis("settings-differ", problem, f"Change settings through the chart only. {survey.restore}")
    return _unreachable(survey, f"a pod that asks for {resource} is admitted unchanged, and would wait for ever")


def _from_refusal(survey: ClusterState, error: KubeError) -> Diagnosis | None:
    if failed := _FAILED_CALL.search(str(error)):
        hook, cause = failed.groups()
        if not _is_ours(hook):
            problem = f"Another webhook, {hook}, is down and blocks GPU pods: {cause}."
            return Diagnosis("other-webhook", problem, "Repair it, or delete its configuration if its owner is gone.")
        untrusted = "x509" in cause or "root certificates" in cause
        return _ca_mismatch(survey, cause) if untrusted else _unreachable(survey, cause)
    denial = _DENIAL.search(str(error))
    if denial is None or not _is_ours(denial[1]):
        raise CannotCheck(f"a dry run of a GPU pod in {survey.install.namespace} did not get that far: {error}")
    if other := _OTHER_SETTINGS.search(denial[2]):
        problem = f"`serve` runs with settings {other[1]}, and the ConfigMap now holds {survey.settings.digest}."
        fix = f"Run `{survey.kubectl} rollout restart deploy/{survey.install.scheduler}`."
        fix = NEW_SANDBOX if survey.in_sandbox else f"{fix} Change settings with `helm upgrade`, which does that."
        return Diagnosis("settings-differ", problem, fix)
    if other := _OTHER_SCHEDULER.search(denial[2]):
        return _taken_by_another_webhook(other[1])
    if "mutating webhook" in denial[2]:
        problem = "GPU pods are denied: our mutating hook is not called, or a later webhook undoes what it did."
        fix = f"Exempt GPU pods from that webhook, or look at ours. {survey.restore}"
        return Diagnosis("other-webhook", problem, fix)
    # Any other denial of ours shows that the webhook works.
    return None


def _is_ours(hook: str) -> bool:
    return hook.endswith(".gpuslice.io")


def _taken_by_another_webhook(scheduler: str) -> Diagnosis:
    problem = f"Another webhook gives GPU pods to the scheduler {scheduler}."
    fix = "Find it with `kubectl get mutatingwebhookconfigurations`, and delete it or uninstall its system."
    return Diagnosis("old-webhook", problem, fix)


def _unreachable(survey: ClusterState, cause: str) -> Diagnosis:
    deployment = f"deploy/{survey.install.scheduler}"
    if _BLOCKED.search(cause):
        fix = (
            "Let the control plane reach the scheduler's pods on their webhook port (8443 unless changed): look at "
            "firewalls and NetworkPolicies, or set the chart's scheduler.hostNetwork."
        )
    elif "not found" in cause:
        fix = survey.restore
    else:
        fix = f"Get a replica of `serve` ready: `{survey.kubectl} logs {deployment}` says what it waits for."
    return Diagnosis("webhook-unreachable", f"The API server gets no answer from the webhook: {cause}.", fix)


def _ca_mismatch(survey: ClusterState, cause: str) -> Diagnosis:
    install = survey.install
    fix = (
        f"`serve` repairs the caBundle when it may: read `{survey.kubectl} logs deploy/{install.scheduler}`, and stop "
        "any tool that overwrites it. A certificate of your own must be current, name "
        f"{install.service}.{install.namespace}.svc, and have its CA in the Secret's ca.crt."
    )
    return Diagnosis("ca-mismatch", f"The API server does not trust the webhook's certificate: {cause}.", fix)


async def _secret_is_untrusted(survey: ClusterState, hooks: list[Json]) -> bool:
    """Whether a hook's caBundle lacks the Secret's CA. A hook that fails open would give no error for that."""
    secret = await unless_refused(survey.own_object("v1", "secrets", survey.install.certificate_secret), None)
    authorities = parse_bundle(mapping(secret, "data").get(CA_FILE, ""))
    return not all(authorities <= trusted_by(hook) for hook in hooks)


def _probe_pod(dialect: Dialect, settings: Settings) -> Json:
    """Builds a pod with the smallest GPU request, which quotas and Pod Security `restricted` accept."""
    limits = {dialect.resources["memory"]: "1", "cpu": "1m", "memory": "16Mi"}
    restricted = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    container = {"name": "probe", "image": "probe:1", "resources": {"limits": limits}, "securityContext": restricted}
    spec = {"containers": [container]}
    if read_request(spec, {}, settings).problems and "cores" in dialect.resources:
        limits[dialect.resources["cores"]] = "1"
    metadata = {"generateName": "gpuslice-doctor-", "annotations": {names.SETTINGS_DIGEST: settings.digest}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

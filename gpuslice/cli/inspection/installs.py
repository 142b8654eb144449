"""Finds an install and its settings, so that no command needs a settings file."""

from gpuslice.core.errors import GpusliceError
from gpuslice.core.names import INSTANCE_LABEL, NAME_LABEL, Install
from gpuslice.core.objects import Object
from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.core.settings.install import Settings, parse_settings
from gpuslice.kube.client import Kube
from gpuslice.kube.errors import Refused
from gpuslice.kube.paths import object_path

ADMISSION_API = "admissionregistration.k8s.io/v1"
_OURS = {"labelSelector": f"{NAME_LABEL}=gpuslice"}
_SETTINGS_KEY = "settings.yaml"


class NotInstalled(GpusliceError):
    pass


async def find_install(kube: Kube, release: str | None, namespace: str | None = None) -> Install:
    installs, refusal = await _search(kube, namespace)
    matching = [i for i in installs if release in (None, i.name) and namespace in (None, i.namespace)]
    if len(matching) == 1:
        return matching[0]
    if not matching and refusal:
        return Install(release or Install().name, namespace or Install().namespace)
    found = ", ".join(f"{install.name} in {install.namespace}" for install in matching or installs)
    if matching:
        raise GpusliceError(f"this cluster has several installs ({found}); choose one with --release")
    if found:
        raise NotInstalled(f"no install matches that release and namespace; this cluster has {found}")
    raise NotInstalled(f"gpuslice is not installed in the cluster at {kube.credentials.server}; check --context")


async def all_installs(kube: Kube) -> list[Install]:
    """Lists every install. Raises if it finds none and was forbidden to look somewhere."""
    installs, refusal = await _search(kube, None)
    if refusal and not installs:
        raise refusal
    return installs


async def read_settings(kube: Kube, install: Install) -> Settings:
    source = f"ConfigMap {install.namespace}/{install.settings_config_map}"
    config_map = await kube.find(object_path("v1", "configmaps", install.settings_config_map, install.namespace))
    if (text := mapping(config_map, "data").get(_SETTINGS_KEY)) is None:
        raise NotInstalled(f"{source} is missing" if config_map is None else f"{source} has no {_SETTINGS_KEY}")
    return parse_settings(text.encode(), source)


def labels_of(obj: Object) -> Json:
    return mapping(obj, "metadata", "labels")


def full_name(obj: Object) -> str:
    return f"{obj['metadata']['namespace']}/{obj['metadata']['name']}"


async def _search(kube: Kube, namespace: str | None) -> tuple[list[Install], Refused | None]:
    """Returns the installs that it finds, and the 403 if the user may not look everywhere."""
    found: set[Install] = set()
    refusal = None
    # Webhook configurations count too: one that outlives its namespace still refuses GPU pods.
    for path in (
        object_path("v1", "configmaps", namespace=namespace or ""),
        object_path(ADMISSION_API, "mutatingwebhookconfigurations"),
    ):
        try:
            objects = await kube.list_all(path, _OURS)
        except Refused as error:
            if error.status != 403:
                raise
            refusal = error
            continue
        for obj in objects:
            if not (release := labels_of(obj).get(INSTANCE_LABEL)):
                continue
            services = (mapping(hook, "clientConfig", "service") for hook in sequence(obj, "webhooks"))
            home = next((each["namespace"] for each in (obj["metadata"], *services) if each.get("namespace")), None)
            # A hook that calls a URL does not say where its install lives.
            if home is None and any(install.name == release for install in found):
                continue
            install = Install(release, home or Install().namespace)
            if obj["metadata"]["name"] in (install.settings_config_map, install.webhook_configuration):
                found.add(install)
    return sorted(found, key=lambda install: (install.name, install.namespace)), refusal

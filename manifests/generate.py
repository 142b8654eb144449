"""Writes the files that follow from the chart and the settings model. Run it through `make manifests`."""

import json
import shutil
from pathlib import Path
from typing import Any

import yaml

from gpuslice.core.names import Install
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import Settings
from gpuslice.sandbox.binaries import Binaries, find_binaries
from gpuslice.sandbox.chart import render

HERE = Path(__file__).parent
SCHEMA_FILE = HERE / "chart" / "values.schema.json"
PLAIN_FILE = HERE / "gpuslice.yaml"
# Prometheus' rules, which the chart holds and manifests/monitoring has a copy of.
RULE_FILES = ("alerts.yaml", "gpu-hours.yaml")

_PLAIN_VERSION = "1.34.3"
_PLAIN_HEADER = f"""\
# Rendered from manifests/chart by `make manifests`, with default values, for Kubernetes {_PLAIN_VERSION}.
# Before you apply it, replace localhost/gpuslice with your image, and give kube-scheduler your cluster's version.
# Below Kubernetes 1.30 the hooks must differ, so use Helm there.
"""

_PORT = {"minimum": 1024, "maximum": 65535}
# A host and perhaps a path, with no scheme and no final slash.
_REGISTRY = {"pattern": "^([^/ ]+(/[^/ ]+)*)?$"}
_IMAGE: dict[str, Json] = {
    "registry": _REGISTRY,
    "tag": {"type": ["string", "integer"]},
    "digest": {"pattern": "^(sha256:[0-9a-f]{64})?$"},
    "repository": {"minLength": 1},
    "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
}
_STRINGS = {"additionalProperties": {"type": "string"}}
# A value's type is that of its default. These add to it, by the end of the value's path.
_LIMITS: dict[str, Json] = {
    **{f".image.{key}": limit for key, limit in _IMAGE.items()},
    ".imageRegistry": _REGISTRY,
    ".imagePullSecrets": {"items": {"type": "object", "required": ["name"]}},
    ".logLevel": {"enum": ["debug", "info", "warning", "error"]},
    ".replicas": {"minimum": 0},
    ".drainSeconds": {"minimum": 0},
    ".webhookPort": _PORT,
    ".statusPort": _PORT,
    ".usagePort": _PORT,
    ".extenderPort": _PORT,
    ".tenantGroups": {"items": {"type": "string", "minLength": 1}},
    ".qps": {"minimum": 1},
    ".burst": {"minimum": 1},
    ".gpuNodes": {"items": {"type": "object", "required": ["key", "operator"]}},
    ".kubeletDir": {"pattern": "^/"},
    ".maxUnavailable": {"type": ["integer", "string"], "minimum": 1, "pattern": "^[0-9]+%$"},
    ".timeoutSeconds": {"minimum": 1, "maximum": 30},
    ".tls.source": {"enum": ["selfManaged", "certManager", "secret"]},
    ".tls.caBundle": {"pattern": "^$|-----BEGIN CERTIFICATE-----"},
    **dict.fromkeys((".nodeSelector", ".podLabels", ".podAnnotations", ".labels", ".annotations"), _STRINGS),
}
# Kubernetes' own structures, which the API server checks.
_OPEN = (".resources", ".podSecurityContext")
_TYPES = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}


def values_schema() -> str:
    schema = _describe(yaml.safe_load((HERE / "chart" / "values.yaml").read_text()), "")
    settings = Settings.model_json_schema(by_alias=True)
    definitions = settings.pop("$defs")
    dialect = definitions["DialectSettings"]
    dialect |= {"type": ["string", "object"], "pattern": f"^({'|'.join(dialect['properties']['base']['enum'])})$"}
    # Helm passes `global` to every subchart.
    schema["properties"] |= {"settings": _for_helm(settings, definitions), "global": {"type": "object"}}
    return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **schema}, indent=2) + "\n"


def _describe(default: Any, path: str) -> Json:
    schema: Json = {"type": _TYPES[type(default)]}
    if isinstance(default, dict) and default and not path.endswith(_OPEN):
        properties = {key: _describe(value, f"{path}.{key}") for key, value in default.items()}
        schema |= {"additionalProperties": False, "properties": properties}
    return schema | next((limit for end, limit in _LIMITS.items() if path.endswith(end)), {})


def _for_helm(schema: Json, definitions: Json) -> Json:
    """pydantic's schema with references inlined, admitting the quoted numbers and booleans that pydantic reads."""
    schema = dict(definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema)
    for prose in ("title", "description", "default"):
        schema.pop(prose, None)
    if "properties" in schema:
        keys = {key: _for_helm(value, definitions) for key, value in schema["properties"].items()}
        required = schema.get("required", ())
        schema["properties"] = {key: value if key in required else _or_empty(value) for key, value in keys.items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _for_helm(schema[key], definitions)
    if "anyOf" in schema:
        schema["anyOf"] = [_for_helm(option, definitions) for option in schema["anyOf"]]
    quoted = {"integer": "^[0-9]+$", "number": r"^[0-9]+(\.[0-9]+)?$", "boolean": "^(true|false)$"}
    if pattern := quoted.get(str(schema.get("type"))):
        schema |= {"type": [schema["type"], "string"], "pattern": pattern}
    return schema


def _or_empty(schema: Json) -> Json:
    """An empty key, such as a section with its keys commented out, means the default."""
    if "type" not in schema:
        return schema
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return {**schema, "type": [*types, "null"], **({"enum": [*schema["enum"], None]} if "enum" in schema else {})}


class _BlockDumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def plain_yaml(binaries: Binaries) -> str:
    # The device plugin mounts kubelet's sockets, which the stricter Pod Security levels forbid.
    metadata = {"name": Install().namespace, "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
    # Written out afresh, so the text does not depend on Helm's version.
    objects = [namespace, *render(binaries, {}, version=_PLAIN_VERSION)]
    return _PLAIN_HEADER + yaml.dump_all(objects, Dumper=_BlockDumper, sort_keys=False, width=120)


if __name__ == "__main__":
    SCHEMA_FILE.write_text(values_schema())
    PLAIN_FILE.write_text(plain_yaml(find_binaries()))
    for name in RULE_FILES:
        shutil.copyfile(HERE / "chart" / "files" / name, HERE / "monitoring" / name)

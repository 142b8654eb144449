"""API paths. Names are escaped, so a user's text cannot address another object."""

from urllib.parse import quote

NODES = "/api/v1/nodes"
PODS = "/api/v1/pods"
RESOURCE_QUOTAS = "/api/v1/resourcequotas"
# A pod that finishes leaves this selection, and a watch reports that as its removal.
UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
FINISHED = {"fieldSelector": "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown"}


def object_path(api_version: str, plural: str, name: str = "", namespace: str = "") -> str:
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{root}{scope}/{plural}" + (f"/{quote(name, safe='')}" if name else "")


def pod_path(namespace: str, name: str = "") -> str:
    return object_path("v1", "pods", name, namespace)


def node_path(name: str) -> str:
    return object_path("v1", "nodes", name)

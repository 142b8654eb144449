"""Loads the API server's address and our credentials, through the official client's configuration loaders."""

import os
import ssl
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from urllib.parse import quote
from urllib.request import getproxies_environment

from kubernetes.aio import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from gpuslice.core.rawjson import Json, mapping, sequence
from gpuslice.kube.errors import KubeError
from gpuslice.kube.exec_plugin import ExecPlugin
from gpuslice.kube.proxies import proxy_for


class Proof(NamedTuple):
    """The headers and TLS context that authenticate one request."""

    headers: list[tuple[str, str]]
    tls: ssl.SSLContext


@dataclass(frozen=True)
class Credentials:
    """An API server's address, and how to authenticate to it."""

    server: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None
    # The kubeconfig context's namespace.
    namespace: str
    _configuration: Any
    _impersonation: tuple[tuple[str, str], ...] = ()
    _plugin: ExecPlugin | None = None
    # Keyed by the exec plugin's key pair. A connection belongs to its context, so none outlives its certificate.
    _plugin_tls: dict[str, ssl.SSLContext] = field(default_factory=dict, repr=False, compare=False)

    async def authorization(self) -> str | None:
        return dict((await self.proof()).headers).get("Authorization")

    async def proof(self) -> Proof:
        """The current credentials. Call it for each request: tokens rotate, and an exec plugin's expire."""
        token, key_pair, _ = await self._plugin.credential() if self._plugin else ("", "", 0)
        header = f"Bearer {token}" if token else await self._configuration.get_api_key_with_prefix("BearerToken")
        headers = [*self._impersonation, *([("Authorization", header.strip())] if header else [])]
        if not key_pair:
            return Proof(headers, self.tls)
        if key_pair not in self._plugin_tls:
            self._plugin_tls.clear()
            self._plugin_tls[key_pair] = _with_key_pair(_tls_context(self._configuration), key_pair)
        return Proof(headers, self._plugin_tls[key_pair])

    def acting_as(self, user: str) -> "Credentials":
        """These credentials, impersonating `user` in place of whom the kubeconfig names."""
        if not user.isprintable():
            raise KubeError(f"cannot act as {user!r}; write a user's name")
        return replace(self, _impersonation=impersonation_headers({"as": user}))

    def rejected(self) -> None:
        """Drops the exec plugin's credential after a 401: it can be revoked, or expire with no stated time."""
        if self._plugin:
            self._plugin.forget()


async def load_credentials(kubeconfig: str | os.PathLike[str] | None, context: str | None = None) -> Credentials:
    """Loads `kubeconfig` or, as kubectl does, $KUBECONFIG, ~/.kube/config or the pod's service account."""
    path = os.fspath(kubeconfig or os.environ.get("KUBECONFIG") or "")
    if not path and os.path.exists(default := os.path.expanduser("~/.kube/config")):
        path = default
    if not path and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise KubeError("no cluster to talk to; pass --kubeconfig or set KUBECONFIG")
    if path and not any(os.path.isfile(os.path.expanduser(part)) for part in path.split(os.pathsep)):
        raise KubeError(f"kubeconfig {path} does not exist; check --kubeconfig and KUBECONFIG")
    try:
        return await _from_kubeconfig(path, context) if path else _from_service_account()
    except Exception as error:  # the loaders raise whatever YAML or a file raised
        raise KubeError(f"cannot use {f'kubeconfig {path}' if path else 'the service account'}: {error}") from error


def impersonation_headers(user: Json) -> tuple[tuple[str, str], ...]:
    """The Impersonate-* headers for the `as` keys of a kubeconfig's user."""
    extra = mapping(user, "as-user-extra")
    headers = (
        *((header, user[key]) for key, header in (("as", "User"), ("as-uid", "Uid")) if user.get(key)),
        *(("Group", group) for group in sequence(user, "as-groups")),
        *((f"Extra-{quote(key, safe='')}", value) for key in extra for value in sequence(extra, key)),
    )
    if headers and not user.get("as"):
        raise KubeError("as-uid, as-groups and as-user-extra need a user to act as; add `as` beside them")
    return tuple((f"Impersonate-{name}", str(value)) for name, value in headers)


def _from_service_account() -> Credentials:
    """In-cluster credentials. They use no proxy: one that a platform sets in every pod is for the internet."""
    configuration = Configuration()
    config.load_incluster_config(configuration)
    return Credentials(
        configuration.host.rstrip("/"), _tls_context(configuration), None, None, "default", configuration
    )


async def _from_kubeconfig(path: str, context: str | None) -> Credentials:
    loader = KubeConfigLoader(KubeConfigMerger(path).config, context, config_base_path=None)
    # The loader has no public way to the context's user and cluster.
    user, cluster = mapping(loader._user and loader._user.value), loader._cluster.value
    # Left in, the loader would run the plugin once, and carry on anonymously if it failed.
    plugin_section = user.pop("exec", None)
    configuration = Configuration()
    await loader.load_and_set(configuration)
    server = configuration.host.rstrip("/")
    if configuration.cert_file or configuration.api_key:
        # As in kubectl, a credential that is written out wins.
        plugin_section = None
    if not (cluster.get("proxy-url") or "http://").startswith(("http://", "https://")):
        raise KubeError("proxy-url: write an http or https proxy")
    return Credentials(
        server,
        _tls_context(configuration),
        configuration.tls_server_name,
        cluster.get("proxy-url") or proxy_for(server, getproxies_environment()),
        loader.current_context["context"].get("namespace") or "default",
        configuration,
        impersonation_headers(user),
        ExecPlugin(plugin_section, loader._user.path, cluster, configuration.ssl_ca_cert) if plugin_section else None,
    )


def _tls_context(configuration: Any) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    # Python 3.13 turns this on, and the CAs of many older clusters fail it.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if configuration.cert_file:
        tls.load_cert_chain(configuration.cert_file, configuration.key_file)
    if not configuration.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    return tls


def _with_key_pair(tls: ssl.SSLContext, key_pair: str) -> ssl.SSLContext:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(key_pair)
        file.flush()
        try:
            tls.load_cert_chain(file.name)
        except ssl.SSLError as error:
            message = "the kubeconfig's credential plugin printed a certificate and key that cannot be used"
            raise KubeError(f"{message}: {error}; correct users[].user.exec") from error
    return tls

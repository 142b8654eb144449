"""The Secret through which replicas share a certificate. Every write names a resourceVersion, so one writer wins.

It holds tls.crt, tls.key and ca.crt as PEM, and format.json: {"v":1,"sha256":"..."}, the digest of those three in that
order. The digest catches damage that our parser would accept and the API server's would not. Unknown keys are kept.
"""

import base64
import hashlib
import logging
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

import orjson

from certs import metrics
from certs.identity import CA_FILE, CERTIFICATE_FILE, KEY_FILE, CertificateError, Identity, to_pem
from certs.issuing import canonical_name, issue, renewal_reason
from certs.watched import Watched
from gpuslice.core.names import INSTANCE_LABEL, NAME_LABEL, Install
from gpuslice.core.rawjson import Json, mapping
from gpuslice.core.stored import Format, take
from gpuslice.kube.client import Kube, Reply

log = logging.getLogger(__name__)

FORMAT_FILE = "format.json"
# An upgrade step gets the keys of format.json, and the Secret's data under "data".
SECRET_FORMAT = Format(version=1)
_APPLY_PATCH = "application/apply-patch+yaml"


class NewerFormat(CertificateError):
    """A later release wrote the Secret. It is left alone, or old and new replicas would overwrite each other."""


def encode(identity: Identity) -> Json:
    files = {
        CERTIFICATE_FILE: to_pem(identity.chain),
        KEY_FILE: identity.key_pem,
        CA_FILE: to_pem(identity.authorities),
    }
    files[FORMAT_FILE] = SECRET_FORMAT.encode({"sha256": _digest(files.values())}).encode()
    return {name: base64.b64encode(content).decode() for name, content in files.items()}


def decode(data: Json) -> Identity:
    try:
        header = orjson.loads(_file(data, FORMAT_FILE))
        version = take(header, "v", int)
    except ValueError as error:
        raise CertificateError(f"{FORMAT_FILE} is unreadable: {error}") from None
    if version > SECRET_FORMAT.version:
        raise NewerFormat(
            f"the certificate Secret has format {version} and this release reads {SECRET_FORMAT.version}; "
            "upgrade gpuslice, or delete the Secret to have a new one made"
        )
    current = SECRET_FORMAT.upgraded({**header, "data": data})
    pems = [_file(current["data"], name) for name in (CERTIFICATE_FILE, KEY_FILE, CA_FILE)]
    identity = Identity.parse(*pems)
    if current.get("sha256") != _digest(pems):
        raise CertificateError(f"the Secret's content does not have the digest in {FORMAT_FILE}")
    return identity


def _file(data: Json, name: str) -> bytes:
    if not (content := base64.b64decode(data.get(name) or "")).strip():
        raise CertificateError(f"the Secret has no {name}")
    return content


def _digest(pems: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pems)).hexdigest()


class SecretSource:
    """Issues and renews the certificate in the Secret that all replicas watch."""

    def __init__(
        self, kube: Kube, install: Install, names: Iterable[str], lifetime: timedelta, changed: Callable[[], None]
    ) -> None:
        self._kube = kube
        self._install = install
        self._names = frozenset(map(canonical_name, names))
        self._lifetime = lifetime
        self._secret = Watched(kube, "v1", "secrets", install.certificate_secret, install.namespace, changed)

    async def run(self) -> None:
        await self._secret.run()

    def read(self) -> Identity | None:
        try:
            identity = decode(mapping(self._secret.value, "data"))
        except CertificateError:
            return None  # maintain() replaces it, or says why it cannot
        return identity if self._names <= identity.names and identity.valid_at(datetime.now(UTC)) else None

    async def maintain(self) -> None:
        if not self._secret.synced:
            return
        secret = self._secret.value or await self._create_empty()
        now, names = datetime.now(UTC), self._names
        try:
            identity = decode(mapping(secret, "data"))
            reason = renewal_reason(identity, names, now)
            if not names <= identity.names:
                # Replicas with different names would otherwise replace each other's certificate for ever.
                names |= identity.names
        except NewerFormat:
            raise
        except CertificateError as error:
            reason = str(error) if secret.get("data") else "the Secret is empty"
        if reason is not None:
            fresh = issue(names, now, self._lifetime)
            patch = {"metadata": {"resourceVersion": secret["metadata"]["resourceVersion"]}, "data": encode(fresh)}
            await self._kube.patch(self._secret.path, patch)
            metrics.ISSUED.inc()
            log.info("issued a serving certificate, because %s", reason, extra={"expires": fresh.expires})

    async def _create_empty(self) -> Reply:
        """Creates the Secret by server-side apply, which keeps existing data and which RBAC can limit to one name."""
        labels = {NAME_LABEL: "gpuslice", INSTANCE_LABEL: self._install.name}
        metadata = {"name": self._install.certificate_secret, "labels": labels}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
        return await self._kube.patch(self._secret.path, secret, _APPLY_PATCH, {"fieldManager": "gpuslice"})

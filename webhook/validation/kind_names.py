"""Checks the kind and the API group of an object in a file. In a cluster, the API server does."""

import difflib
import unicodedata

from gpuslice.core.errors import Finding, quoted
from webhook.templates.kinds import built_in_kinds, is_kubernetes_own


def mistyped_kind(group: str, kind: str) -> Finding | None:
    """Denies a misspelt kind or a wrong API group, which would otherwise be skipped unchecked."""
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", kind))).lower()
    known = (("", "Pod"), *built_in_kinds())
    own = is_kubernetes_own(group)
    if own and (home := next((g for g, name in known if name == kind and is_kubernetes_own(g)), None)) is not None:
        return Finding("apiVersion", f"{kind} is not in this API group; write {f'{home}/v1'.lstrip('/')}")
    siblings = {name.lower(): name for its_group, name in known if its_group == group}
    # Other projects add kinds to their groups, so there a similar name may be a real one.
    close = difflib.get_close_matches(letters[:100], siblings, n=1, cutoff=0.85 if own else 1)
    return Finding("kind", f"{quoted(kind)} is not a kind; write {siblings[close[0]]}") if close else None

"""Finds the Kubernetes objects in files, folders and standard input."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.documents import LARGEST_FILE, Document, DocumentError, load_documents
from gpuslice.core.field_path import Keys
from gpuslice.core.rawjson import Json, is_object, mapping

_STANDARD_INPUT = Path("-")
_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Manifest:
    value: Json
    source: str
    document: Document
    # Where it is in the document, for the items of a list.
    keys: Keys

    @property
    def title(self) -> str:
        if not is_object(self.value):
            return ""
        metadata = mapping(self.value, "metadata")
        name = metadata.get("name") or metadata.get("generateName")
        return f"{self.value['kind']}/{name}"[:320] if isinstance(name, str | int) else str(self.value["kind"])[:64]

    def line_of(self, keys: Sequence[str | int]) -> int:
        return self.document.line_of((*self.keys, *keys))


def read_manifests(paths: Sequence[Path], *, fragments: bool = False) -> Iterator[Manifest | DocumentError]:
    """Yields each object in `paths`. Errors are yielded too, so that one bad file does not hide the next.

    With `fragments`, it also yields a folder's documents that have no kind, such as Helm values and patches.
    """
    anything = False
    for path in paths:
        in_folder = path != _STANDARD_INPUT and os.path.isdir(path)
        for file in _files_under(path) if in_folder else [path]:
            for found in [file] if isinstance(file, DocumentError) else _read(file, in_folder):
                counts = isinstance(found, DocumentError) or is_object(found.value)
                anything |= counts
                if counts or fragments:
                    yield found
    if not anything:
        # In `helm template | gpuslice check -`, this is all that shows of a failed `helm`.
        yield DocumentError(", ".join(map(_name, paths)), None, "there is no Kubernetes object in it")


def _files_under(folder: Path) -> list[Path | DocumentError]:
    found: list[Path | DocumentError] = []

    def note(error: OSError) -> None:
        found.append(DocumentError(str(error.filename), None, f"cannot read it: {error.strerror}"))

    for parent, folders, files in os.walk(folder, onerror=note):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(_SUFFIXES)]
    return found


def _name(path: Path) -> str:
    return "<stdin>" if path == _STANDARD_INPUT else str(path)


def _read(path: Path, in_folder: bool) -> Iterator[Manifest | DocumentError]:
    source = _name(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == _STANDARD_INPUT else path.open("rb") as file:
            documents = load_documents(file.read(LARGEST_FILE + 1), source)
    except OSError as error:
        yield DocumentError(source, None, f"cannot read it: {error.strerror}")
    except DocumentError as error:
        yield error
    else:
        for document in documents:
            yield from _objects(document.value, (), source, document, in_folder)


def _objects(
    value: object, keys: Keys, source: str, document: Document, in_folder: bool
) -> Iterator[Manifest | DocumentError]:
    fields = mapping(value)
    kind, version = fields.get("kind"), fields.get("apiVersion")
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _objects(item, (*keys, position), source, document, in_folder)
    elif isinstance(kind, str) and kind.endswith("List") and isinstance(fields.get("items"), list):
        # The API server leaves the kind out of a PodList's items.
        implied = {"apiVersion": version, "kind": kind.removesuffix("List")}
        for position, item in enumerate(fields["items"]):
            whole = {**implied, **item} if isinstance(item, dict) else item
            yield from _objects(whole, (*keys, "items", position), source, document, False)
    elif is_object(fields):
        yield Manifest(fields, source, document, keys)
    # A folder of manifests also holds values files and the like.
    elif not in_folder or ("spec" in fields and (kind or version)):
        missing = "kind" if version and isinstance(version, str) else "apiVersion"
        cause = f"{missing} is missing" if fields else "expected a Kubernetes object, with apiVersion and kind"
        yield DocumentError(source, document.line_of(keys), cause)
    elif fields:
        yield Manifest(fields, source, document, keys)

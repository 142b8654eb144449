"""Follows the sizes of gangs that other objects hold, such as PodGroups."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuslice.core.gang import Gang
from gpuslice.core.group_kinds import GroupKind, group_kinds
from gpuslice.core.rawjson import Json
from gpuslice.core.settings.install import Settings
from gpuslice.kube.client import Kube
from gpuslice.kube.optional import OptionalReflector

# How long pods wait for the object that they name, which one `kubectl apply` may create just after them.
GRACE_SECONDS = 5.0
# Rare, since a pod that names a group makes us look at once.
_LOOK_EVERY_SECONDS = 60.0
_MOST_GIVEN_UP = 10_000


class _Size(NamedTuple):
    # Of the object that holds it.
    uid: str
    size: int | None


class GroupSizes:
    """Answers for gangs whose pods do not say their size.

    `on_change(group)` is called when `size_of` or `is_awaited` may answer differently for the gangs whose
    `Gang.group` that is.
    """

    def __init__(self, kube: Kube, settings: Settings, on_change: Callable[[Gang], None]) -> None:
        self._on_change = on_change
        self._sizes: dict[GroupKind, dict[Gang, _Size]] = {kind: {} for kind in group_kinds(settings)}
        # By the UID of the object that holds them.
        self._held: dict[str, list[Gang]] = {}
        self._awaited: dict[Gang, asyncio.TimerHandle] = {}
        # Groups that were awaited in vain, oldest first.
        self._given_up: dict[Gang, None] = {}
        self._reflectors = {
            kind: OptionalReflector(
                kube,
                kind.api_versions,
                kind.plural,
                partial(self._observe, kind),
                partial(self._forget, kind),
                look_every_seconds=_LOOK_EVERY_SECONDS,
                on_missing=self._give_up_on_missing_kinds,
            )
            for kind in self._sizes
        }

    def size_of(self, gang: Gang) -> int | None:
        """At least 2, or None if no object gives the group such a size. Then its pods are placed alone."""
        group = gang.group
        return next((sizes[group].size for sizes in self._sizes.values() if group in sizes), None)

    def is_awaited(self, gang: Gang) -> bool:
        """Whether the gang's pods should wait, because the object that they name may be about to appear.

        That lasts GRACE_SECONDS from the first call at most, and hardly at all in a cluster that has no such kind.
        """
        group = gang.group
        if any(group in sizes for sizes in self._sizes.values()):
            return False
        if group not in self._awaited and group not in self._given_up and (reflectors := self._reflectors_for(group)):
            self._awaited[group] = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._give_up, group)
            for reflector in reflectors:
                reflector.look_now()
        return group in self._awaited

    def await_anew(self, gang: Gang) -> None:
        """Call when a gang's last member has gone. The next pods to name it may come with its PodGroup, or its kind."""
        if gang.group in self._awaited:
            self._give_up(gang.group)
        self._given_up.pop(gang.group, None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for reflector in self._reflectors.values():
                tasks.create_task(reflector.run())

    async def wait_until_synced(self) -> None:
        """Returns once each kind is listed or found missing, or after the grace: a broken CRD must not stop us."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                for reflector in self._reflectors.values():
                    await reflector.synced.wait()

    def _reflectors_for(self, group: Gang) -> list[OptionalReflector]:
        return [reflector for kind, reflector in self._reflectors.items() if kind.convention is group.convention]

    def _observe(self, kind: GroupKind, obj: Json) -> None:
        namespace = obj["metadata"].get("namespace", "")
        sizes = {Gang(namespace, kind.convention, name): size for name, size in kind.sizes(obj).items()}
        self._replace(kind, obj["metadata"]["uid"], sizes)

    def _forget(self, kind: GroupKind, uid: str) -> None:
        self._replace(kind, uid, {})

    def _replace(self, kind: GroupKind, uid: str, new: dict[Gang, int | None]) -> None:
        """Takes in what one object now holds."""
        table = self._sizes[kind]
        for group in self._held.pop(uid, ()):
            # A new list shows an object's replacement before it shows that the old one is gone.
            if group not in new and group in table and table[group].uid == uid:
                del table[group]
                self._on_change(group)
        if new:
            self._held[uid] = list(new)
        for group, size in new.items():
            old, table[group] = table.get(group), _Size(uid, size)
            self._given_up.pop(group, None)
            if timer := self._awaited.pop(group, None):
                timer.cancel()
            if old is None or old.size != size:
                self._on_change(group)

    def _give_up_on_missing_kinds(self) -> None:
        for group in list(self._awaited):
            if all(each.synced.is_set() and not each.is_served for each in self._reflectors_for(group)):
                self._give_up(group)

    def _give_up(self, group: Gang) -> None:
        self._awaited.pop(group).cancel()
        self._given_up[group] = None
        if len(self._given_up) > _MOST_GIVEN_UP:
            del self._given_up[next(iter(self._given_up))]
        self._on_change(group)

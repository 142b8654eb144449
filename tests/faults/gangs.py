"""Makes gangs, and judges them from pods alone. It knows them by labels of its own, not as gpuslice does."""

from collections import defaultdict

from gpuslice.core import names
from tests.cluster import gpu_pod

GANG, SIZE = "test-gang", "test-size"


def gang(name, shapes, *, declared=True, **fields):
    """A pod for each shape. Unless `declared`, only the audit knows that they are a gang."""
    size = str(len(shapes))
    annotations = {names.GANG: name, names.GANG_SIZE: size} if declared else {}
    return [
        gpu_pod(f"{name}-{n}", shape, annotations=annotations, labels={GANG: name, SIZE: size}, **fields)
        for n, shape in enumerate(shapes)
    ]


def gang_of(pod):
    name = pod["metadata"].get("labels", {}).get(GANG)
    return name and (pod["metadata"]["namespace"], name)


def size_of(pod):
    return int(pod["metadata"]["labels"][SIZE])


def is_bound(pod):
    return bool(pod["spec"].get("nodeName"))


def gangs_among(pods):
    """The members of each gang, but for those that are terminating."""
    members = defaultdict(list)
    for pod in pods:
        if gang_of(pod) and "deletionTimestamp" not in pod["metadata"]:
            members[gang_of(pod)].append(pod)
    return members


def partial_gangs(pods):
    """The names of the gangs that hold cards and cannot run."""
    bound = gangs_among(filter(is_bound, pods))
    return sorted(name for (_, name), members in bound.items() if len(members) < size_of(members[0]))


def waiting_gangs(pods):
    """The members of each gang that lacks nothing but room."""
    waiting = gangs_among(pod for pod in pods if not is_bound(pod))
    return [members for members in waiting.values() if len(members) == size_of(members[0])]


def can_pack(shares, free):
    """Whether the shares fit on cards with this much free, in any way at all."""
    if not shares:
        return True
    first, *rest = shares
    choices = {room: at for at, room in enumerate(free) if room >= first}
    return any(can_pack(rest, [*free[:at], room - first, *free[at + 1 :]]) for room, at in choices.items())


class GangHistory:
    """What only the order of events shows. Give it every state of every pod, as one watch delivers them."""

    def __init__(self):
        self._created, self._bound = defaultdict(set), defaultdict(set)
        # Gangs with a member that was bound before the last one existed.
        self.early = set()
        self.were_whole = set()

    def see(self, pods):
        """Takes pods that have been seen at one moment."""
        members = [(gang_of(pod), pod) for pod in pods if gang_of(pod)]
        for key, pod in members:
            self._created[key].add(pod["metadata"]["name"])
        for key, pod in members:
            if is_bound(pod):
                self._bound[key].add(pod["metadata"]["name"])
                if len(self._created[key]) < size_of(pod):
                    self.early.add(key[1])
                if len(self._bound[key]) == size_of(pod):
                    self.were_whole.add(key[1])

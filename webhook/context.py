"""What admission reads besides the object under review: the settings, the cluster and the install."""

from dataclasses import dataclass, field

from gpuslice.core.cluster_view import ClusterView
from gpuslice.core.names import Install
from gpuslice.core.older_views import completed
from gpuslice.core.settings.install import Settings
from webhook.readings import Readings


@dataclass(slots=True)
class Context:
    settings: Settings
    cluster: ClusterView
    install: Install
    # In a cluster, admission shares a thread with the allocator, so a large object is checked only in part.
    in_a_hurry: bool = True
    readings: Readings = field(init=False)

    def __post_init__(self) -> None:
        self.cluster = completed(self.cluster)
        self.readings = Readings(self.settings)

"""Public names: resources, annotations, and the objects of one install."""

from dataclasses import dataclass

PREFIX = "gpuslice.io/"

SLOT = PREFIX + "slot"
TOTAL_MEMORY = PREFIX + "total-memory"
WHOLE_GPU = "nvidia.com/gpu"

ALLOCATION = PREFIX + "allocation"
INVENTORY = PREFIX + "inventory"
CORDONED_GPUS = PREFIX + "cordoned-gpus"
# The node annotations that cordon cards, under any device plugin.
CORDONS = (CORDONED_GPUS, "hami.io/device-cordon")
# Changing it makes kube-scheduler retry a pod, and voids any Binding made for an older version of that pod.
NUDGE = PREFIX + "nudge"
# A pod condition. Its message is the UID of the member after which this one is evicted.
EVICTED_AFTER = PREFIX + "evicted-after"
# The type of a pod condition, whose message has the cards that are saved for the pod.
ROOM_SAVED = PREFIX + "RoomSaved"
SETTINGS_DIGEST = PREFIX + "settings-digest"

USE_MODELS = PREFIX + "use-models"
AVOID_MODELS = PREFIX + "avoid-models"
USE_UUIDS = PREFIX + "use-uuids"
AVOID_UUIDS = PREFIX + "avoid-uuids"
POLICY = PREFIX + "policy"
MIG = PREFIX + "mig"
GANG = PREFIX + "gang"
GANG_SIZE = PREFIX + "gang-size"
GANG_KEYS = (GANG, GANG_SIZE)
# The label by which a namespace asks that its idle pods be evicted.
EVICT_IDLE_AFTER = PREFIX + "evict-idle-after"
# Beside it, the one that includes the pods that have a controller.
EVICT_IDLE_CONTROLLED = PREFIX + "evict-idle-controlled"
# The label on a pod of `gpuslice verify`.
VERIFY = PREFIX + "verify"
# The release's name, on the ConfigMaps of moves and of consolidation. Admission and `cleanup` find them by it.
MOVES = PREFIX + "moves"
# The label on a sandbox's node that runs no container.
SIMULATED = PREFIX + "simulated"
# Labels whose value is a pool's name: on a pod that asks for a node, and on one that keeps such pods off an empty node.
PLACEHOLDER = PREFIX + "placeholder"
KEEPER = PREFIX + "keeper"
# On both, a digest of the pool's selector and tolerations.
POOL_DIGEST = PREFIX + "pool-digest"
# On a placeholder that replaces another, when the first was created, in Unix time.
ASKED_SINCE = PREFIX + "asked-since"
# The label, set to "true", on the pods whose nodes a placeholder avoids. No waiting GPU pod has it.
TENANT = PREFIX + "tenant"
PLACEHOLDER_COMPONENT = "placeholder"
# The reasons of Events on a waiting pod.
NODE_REQUESTED, NODE_NOT_REQUESTED = "NodeRequested", "NodeNotRequested"

NAME_LABEL = "app.kubernetes.io/name"
INSTANCE_LABEL = "app.kubernetes.io/instance"
COMPONENT_LABEL = "app.kubernetes.io/component"

# Prefixes of the warnings in an inventory, by which `doctor` tells them apart.
NO_CARD_FROM_RUNTIME = "the container runtime would hand out no card"
STALE_LOADER_CACHE = "a container's loader cache is not refreshed"
CANNOT_ENFORCE = "shares cannot be enforced"
NO_DRIVER_LIMIT = "the node has no memory limit of the driver's own"
UNENFORCED_PODS = "pods that predate the settings, or have lost their limits folder, are not held to their shares"

GPUS_ENV = "GPUSLICE_GPUS"
MEMORY_ENV = "GPUSLICE_MEMORY_MIB"
VISIBLE_DEVICES_ENV = "NVIDIA_VISIBLE_DEVICES"
# Tells a pod of `gpuslice verify` that its node claims the driver's limit.
TRY_DRIVER_LIMIT_ENV = "GPUSLICE_TRY_DRIVER_LIMIT"


@dataclass(frozen=True, slots=True)
class Install:
    """The names of one Helm release's objects. The chart's templates spell the same names."""

    name: str = "gpuslice"
    namespace: str = "gpuslice-system"

    @property
    def service(self) -> str:
        return self.name

    @property
    def webhook_configuration(self) -> str:
        """Names both the mutating and the validating configuration."""
        return self.name

    @property
    def certificate_secret(self) -> str:
        return f"{self.name}-tls"

    @property
    def settings_config_map(self) -> str:
        """Holds the settings under the key `settings.yaml`."""
        return f"{self.name}-settings"

    @property
    def moves_config_map(self) -> str:
        """Holds the plan of moves and its progress. Also names the Role that lets a user write it."""
        return f"{self.name}-moves"

    @property
    def consolidation_config_map(self) -> str:
        """Holds what consolidation has done, for the next leader."""
        return f"{self.name}-consolidation"

    @property
    def scheduler(self) -> str:
        """Names the scheduler's Deployment, service account and Lease."""
        return f"{self.name}-scheduler"

    @property
    def device_plugin(self) -> str:
        """Names the plugin's DaemonSet and service account."""
        return f"{self.name}-device-plugin"

    @property
    def verify(self) -> str:
        """Names the PodTemplate that `gpuslice verify` makes its pods from."""
        return f"{self.name}-verify"

    @property
    def placeholder(self) -> str:
        """Names the PodTemplate, PriorityClass and Role of placeholders, and starts the name of each."""
        return f"{self.name}-placeholder"

    @property
    def allocator_user(self) -> str:
        return f"system:serviceaccount:{self.namespace}:{self.scheduler}"

    def labels(self, component: str) -> dict[str, str]:
        """The labels that select the pods of `scheduler` or `device-plugin`."""
        return {NAME_LABEL: "gpuslice", INSTANCE_LABEL: self.name, COMPONENT_LABEL: component}

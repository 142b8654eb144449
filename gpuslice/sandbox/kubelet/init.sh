# Process 1 of the node. It arranges the new namespaces so that kubelet and containerd change nothing outside them.
# Usage: sh init.sh HOSTNAME NVML_DIRECTORY NVML_MOUNT_POINT "ADDRESS..." COMMAND...
set -eu
name=$1 nvml=$2 nvml_mount_point=$3 addresses=$4
shift 4

# Without -n, mount would write the host's /run/mount/utab.
mount() { command mount -n "$@"; }
empty() { mkdir -p "$1" && mount -t tmpfs -o mode=755 tmpfs "$1"; }

echo "$name" > /proc/sys/kernel/hostname
ip link set lo up
for address in $addresses; do ip address add "$address/32" dev lo; done

cd "$nvml"
empty /run
mkdir -p "$nvml_mount_point"
mount --no-canonicalize --bind . "$nvml_mount_point"
cd /

for directory in /etc /usr/local /var/lib; do
    layer=/run/overlays$directory
    mkdir -p "$layer/upper" "$layer/work"
    mount -t overlay -o "lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work" overlay "$directory"
done
# These hide any state and configuration of the host's own container runtime and kubelet.
for directory in /var/log /var/lib/kubelet /var/lib/containerd /var/lib/cni /etc/containerd /etc/cni /etc/cdi \
    /etc/nvidia-container-runtime; do
    empty "$directory"
done

# Mounted afresh, cgroups show the node's own groups as their roots, and /sys its own network devices.
[ -e /sys/fs/cgroup/cgroup.controllers ] && v2_only=true || v2_only=false
umount -n -l /sys/fs/cgroup
mount -t sysfs -o ro sysfs /sys
if $v2_only; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
    empty /sys/fs/cgroup
    for controllers in $(cut -d: -f2 /proc/self/cgroup); do
        directory=/sys/fs/cgroup/${controllers#name=}
        mkdir "$directory"
        case $controllers in
            name=*) mount -t cgroup -o "none,$controllers" cgroup "$directory" ;;
            *) mount -t cgroup -o "$controllers" cgroup "$directory" ;;
        esac
        for controller in $(echo "${controllers#name=}" | tr , ' '); do
            [ -e "/sys/fs/cgroup/$controller" ] || ln -s "$directory" "/sys/fs/cgroup/$controller"
        done
    done
    if grep -q '^0::' /proc/self/cgroup; then
        mkdir /sys/fs/cgroup/unified
        mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified
    fi
fi

# kubelet sets these for the whole kernel unless they already read as it wants. Only net/ belongs to the namespace.
mkdir -p /run/sysctl/net
mount --bind /proc/sys/net /run/sysctl/net
mount --bind -o ro /proc/sys /proc/sys
mount --bind /run/sysctl/net /proc/sys/net
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    key=${setting%=*}
    [ -e "/proc/sys/$key" ] || continue
    echo "${setting#*=}" > "/run/sysctl/${key##*/}"
    mount --bind "/run/sysctl/${key##*/}" "/proc/sys/$key"
done

# A /dev of its own, for the driver's nodes, and without the host's cards or kernel log.
empty /run/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /run/dev
cp -a /dev/null /run/dev/kmsg
ln -s /proc/self/fd pts/ptmx /run/dev
mkdir /run/dev/pts /run/dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts /run/dev/pts
mount --move /run/dev /dev

# The node's kernel modules are those written here, so a driver of the host's own is not mistaken for its.
mkdir /run/modules
cp -r --parents /sys/module/overlay/parameters /run/modules 2>/dev/null && mv /run/modules/sys/module/* /run/modules
mount --bind /run/modules /sys/module
mkdir /run/proc-driver
mount --bind /run/proc-driver /proc/driver

# unshare cut every mount off from the host's, so this shares them with containers only.
mount --make-rshared /
exec "$@"

"""Runs a built library in a root that has glibc 2.17 and the plugin's mounts: natively with an empty environment."""

import platform
import shutil
import subprocess
from pathlib import Path

from gpuslice.core.quantity import MIB
from gpuslice.limiter.folder import FOLDER_VARIABLE, MOUNT_POINT, LimitsFolder
from tests.limiter.nvidia import oldest_glibc, unshare

NATIVE = platform.machine()

_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_PROBES = Path(__file__).with_name("probes")
_CARD = "GPU-00000000-0000-0000-0000-000000000000"


def run_tenant(library, root, machine=NATIVE):
    """Returns what probes/tenant.c printed, and the library's count of refusals."""
    sysroot, libraries = oldest_glibc(_PLATFORMS[machine]), root / "lib64"
    shutil.copytree(sysroot / "lib64", libraries, symlinks=True)
    (root / "lib").symlink_to("lib64")
    # Debian's gcc looks in its own folders before the sysroot's, unless it is told otherwise.
    gcc = [f"{machine}-linux-gnu-gcc", f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64", f"-L{sysroot}/usr/lib64"]
    gcc += [f"-isystem{sysroot}/usr/include", "-D_GNU_SOURCE", "-fPIC", "-Wl,--no-as-needed"]
    for output, source, *flags in (
        (libraries / "libcuda.so.1", "small_driver.c", "-shared", "-Wl,-Bsymbolic,-soname,libcuda.so.1"),
        (libraries / "libwrapper.so", "wrapper.c", "-shared", f"-L{libraries}", "-l:libcuda.so.1", "-ldl"),
        (root / "bystander", "bystander.c"),
        (root / "tenant", "tenant.c", f"-L{libraries}", "-lwrapper", "-l:libcuda.so.1", "-ldl"),
    ):
        subprocess.run([*gcc, "-o", output, _PROBES / source, *flags], check=True)
    (libraries / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    folder = LimitsFolder(root / MOUNT_POINT[1:])
    folder.create({_CARD: 1024 * MIB}, library)
    (root / "etc").mkdir()
    shutil.copy(folder.preload, root / "etc/ld.so.preload")
    # qemu would fall back on this machine's.
    (root / "etc/ld.so.cache").touch()

    def run(program, *arguments):
        # Binding at once finds every symbol that this glibc lacks, or keeps in another library.
        environment = {} if program == "tenant" else {"LD_BIND_NOW": "1"}
        if machine == NATIVE:
            command = [*unshare("--map-root-user"), f"--root={root}", f"/{program}"]
        else:
            # qemu finds libraries in the root, but not the preload file or the mounted folder.
            variables = f"LD_PRELOAD={folder.library},{FOLDER_VARIABLE}={folder.path}"
            command = [shutil.which(f"qemu-{machine}"), "-L", root, "-E", variables, root / program]
        done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    done = run("tenant")
    assert run("bystander", "libwrapper.so").stderr == ""
    # The busybox image has none.
    (libraries / "libdl.so.2").unlink()
    assert run("bystander").stderr == ""
    assert all(line.startswith("gpuslice: refused") for line in done.stderr.splitlines()), done.stderr
    return {**dict(word.split("=") for word in done.stdout.split()), "refusals": folder.refusals()[_CARD]}


def assert_enforces_under_the_oldest_glibc(library, root, machine=NATIVE):
    results = run_tenant(library, root, machine)
    assert results == {
        "glibc": "2.17",
        "depth": "1",
        "launch": "123",
        "refusals": 4,
        **dict.fromkeys(("first", "managed", "freed"), "0"),
        **dict.fromkeys(("linked", "handle", "lookup", "child"), "2"),
    }, results

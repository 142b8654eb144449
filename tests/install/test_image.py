"""What the image holds."""

import subprocess

import pytest

from gpuslice.limiter.folder import LIBRARY
from tests.install.images import IMAGE, run
from tests.limiter.oldest_glibc import assert_enforces_under_the_oldest_glibc

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

_LIBRARY = f"opt/gpuslice/lib/*/site-packages/gpuslice/limiter/{LIBRARY}"


def test_the_image_has_the_built_limiter_and_no_compiler(image, tmp_path):
    script = "from gpuslice.limiter.build import library; print(library())"
    inside = ["chroot", "--userspec=65532:65532", image.files]
    library = image.files / run(*inside, "/opt/gpuslice/bin/python", "-I", "-c", script).strip()[1:]

    assert [library] == list(image.files.glob(_LIBRARY))
    assert not [path for name in ("cc", "gcc*", "clang*") for path in image.files.glob(f"usr/bin/{name}")]
    assert_enforces_under_the_oldest_glibc(library, tmp_path)


def test_the_check_in_the_images_build_fails_on_a_library_that_needs_a_later_glibc(builder, image):
    files = builder.files_of(IMAGE)
    (library,) = files.glob(_LIBRARY)
    source = "int getentropy(); int f(void) { return getentropy(); }"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=source, text=True, check=True)

    command = ["chroot", files, "/opt/gpuslice/bin/python", "-P", "-m", "gpuslice.limiter.portability"]
    checked = subprocess.run(command, capture_output=True, text=True)

    assert checked.returncode and "GLIBC_2.25 of libc.so.6, for getentropy" in checked.stderr

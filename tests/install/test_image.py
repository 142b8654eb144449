"""What the image holds."""

import shutil

import pytest

from gpuslice.limiter.folder import LIBRARY
from tests.install.images import run
from tests.limiter.oldest_glibc import assert_enforces_under_the_oldest_glibc

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_the_image_has_the_built_limiter_and_no_compiler(image, tmp_path):
    script = "from gpuslice.limiter.build import library; print(library())"
    inside = [shutil.which("chroot"), "--userspec=65532:65532", image.files]
    library = image.files / run(*inside, "/opt/gpuslice/bin/python", "-I", "-c", script).strip()[1:]

    assert [library] == list(image.files.glob(f"opt/gpuslice/lib/*/site-packages/gpuslice/limiter/{LIBRARY}"))
    assert not [path for name in ("cc", "gcc*", "clang*") for path in image.files.glob(f"usr/bin/{name}")]
    assert_enforces_under_the_oldest_glibc(library, tmp_path)

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.install.images import IMAGE, Builder, why_no_image


class Image(NamedTuple):
    archive: Path
    files: Path


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    if reason := why_no_image():
        pytest.skip(f"NO IMAGE BUILD: {reason}")
    folder = tmp_path_factory.mktemp("images")
    yield Builder(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def image(builder):
    return Image(builder.project_image(IMAGE), builder.files_of(IMAGE))

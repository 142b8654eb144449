import pytest

from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInNvml
from tests.cli.limit.support import UUIDS


@pytest.fixture
def driver(tmp_path):
    nvml = StandInNvml(tmp_path / "driver", [StandInCard(uuid, 16384) for uuid in UUIDS])
    nvml.install()
    nvml.build_driver()
    yield nvml
    nvml.kernel_module.close()


@pytest.fixture
def env(driver, tmp_path):
    """The variables for a command over the stand-in driver. It must leave no temporary file."""
    (temporary := tmp_path / "tmp").mkdir()
    yield {**driver.environment(), "TMPDIR": str(temporary)}
    assert list(temporary.iterdir()) == []

import pytest


@pytest.fixture
def env(driver, tmp_path):
    """The variables for a command over the stand-in driver. It must leave no temporary file."""
    (temporary := tmp_path / "tmp").mkdir()
    yield {**driver.environment(), "TMPDIR": str(temporary)}
    assert list(temporary.iterdir()) == []

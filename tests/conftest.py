"""Fixtures over real Kubernetes binaries. GPUSLICE_KUBERNETES_VERSION, or --kubernetes-version, picks the version."""

import os
import signal
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from gpuslice.sandbox.binaries import FOLDER_VARIABLE, VERSION_VARIABLE, find_binaries
from gpuslice.sandbox.cluster import Sandbox
from gpuslice.sandbox.control_plane import ControlPlane
from gpuslice.sandbox.feature_gates import parse_feature_gates
from gpuslice.sandbox.kubelet import why_unavailable
from gpuslice.sandbox.kubelet.nvml import StandInCard, StandInNvml
from tests.cluster import DEFAULT_NODES, Cluster
from tests.limiter.programs import CARD_MIB, UUIDS
from tests.ordering import Needs, group_of

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
hypothesis_settings.load_profile("seeded")

_running_planes = []


def pytest_addoption(parser):
    parser.addoption("--kubernetes-version", help="such as 1.30; default: the newest that the sandbox knows")
    parser.addoption("--feature-gate", action="append", default=[], help="NAME=true, for every cluster of the tests")


def pytest_configure(config):
    # No test may reach the developer's own cluster, even by mistake.
    os.environ["KUBECONFIG"] = "/nonexistent/tests-name-their-kubeconfig"
    for variable in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_MASTER", "GPUSLICE_SANDBOX"):
        os.environ.pop(variable, None)
    # A shell starts a background job with SIGINT ignored, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if version := config.getoption("--kubernetes-version"):
        os.environ[VERSION_VARIABLE] = version


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = {item: group_of(item) for item in items}
    # Within a group, the tests that choose settings of their own come last.
    items.sort(key=lambda item: (*groups[item], "use_cluster" in item._fixtureinfo.argnames))
    for item, (needs, group) in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
        if needs is not Needs.NO_CLUSTER:
            item.add_marker(pytest.mark.cluster)
        if "binaries" in item.fixturenames:
            item.add_marker(pytest.mark.sandbox)
        if item.get_closest_marker("kubelet") and (reason := why_unavailable()):
            item.add_marker(pytest.mark.skip(reason=f"NO REAL KUBELET: {reason}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "binaries" in item.fixturenames:
        for plane in _running_planes:
            for name, process in plane.workspace.processes.items():
                if name.startswith(("serve-", "kube-scheduler-")):
                    report.sections.append((f"end of the log of {name}", process.log_tail()))
    return report


@pytest.fixture(autouse=True)
def _unmarked_tests_find_no_binaries(request):
    """So a test that starts a sandbox through a subprocess fails until it is marked."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("cluster"):
            patch.setenv(FOLDER_VARIABLE, "/nonexistent/mark-this-test-with-cluster")
        yield


@pytest.fixture(scope="session")
def binaries():
    return find_binaries()


@pytest.fixture(scope="session")
def session_gates(pytestconfig):
    return parse_feature_gates(pytestconfig.getoption("--feature-gate"))


@pytest.fixture(scope="session")
def control_plane(binaries, session_gates):
    """Shared, with no gpuslice in it. Remove what you add."""
    with ControlPlane(binaries, audit=True, feature_gates=session_gates) as plane:
        yield plane


@pytest.fixture(scope="session")
def open_cluster(binaries, session_gates):
    """`with open_cluster(settings, nodes, kubelet=True) as cluster` starts a sandbox that no other test shares."""

    @contextmanager
    def opened(settings=None, nodes=DEFAULT_NODES, feature_gates=None, **options):
        gates = {**session_gates, **(feature_gates or {})}
        with Sandbox(settings, nodes, binaries=binaries, feature_gates=gates, **options) as sandbox:
            _running_planes.append(sandbox.plane)
            try:
                yield Cluster(sandbox.plane, sandbox)
            finally:
                _running_planes.remove(sandbox.plane)

    return opened


@pytest.fixture(scope="session")
def use_cluster(open_cluster):
    """`use_cluster(settings, nodes, **options)` gives the shared sandbox with no pods; see Sandbox.configure.

    Asking for what the last test had is nearly free. Anything else restarts `serve`.
    """
    with open_cluster(replicas=0, audit=True) as shared:

        def use(settings=None, nodes=DEFAULT_NODES, **options):
            shared.reset()
            shared.sandbox.configure(settings, nodes, **options)
            return shared

        yield use


@pytest.fixture
def cluster(use_cluster):
    """The shared sandbox with default settings and one node, gpu-1, that has two cards of 16384 MiB."""
    return use_cluster()


@pytest.fixture(scope="module")
def installed(use_cluster):
    """The same as `cluster`, set up once for a module."""
    return use_cluster()


@pytest.fixture
def driver(tmp_path):
    """The stand-in driver with two cards, for programs that run outside any cluster."""
    nvml = StandInNvml(tmp_path / "driver", [StandInCard(uuid, CARD_MIB) for uuid in UUIDS])
    nvml.install()
    nvml.build_driver()
    yield nvml
    nvml.kernel_module.close()

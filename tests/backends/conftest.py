import pytest

from airflow_jobgrid import CloudBatch
from tests.backends.driver import Driver
from tests.backends.local.support import fake_engines, local_pool
from tests.support.kubernetes import BUSYBOX
from tests.support.servers import lab


@pytest.fixture
def host(tmp_path):
    with local_pool(tmp_path / "the pool's state") as driver:
        yield driver


@pytest.fixture(scope="session")
def podman_lab():
    return lab("podman.sh", "up")


@pytest.fixture
def podman(podman_lab, tmp_path, monkeypatch):
    fake_engines(tmp_path / "bin", monkeypatch, podman=f'exec "{podman_lab["LAB_PODMAN_BIN"]}/podman" "$@"')
    with local_pool(tmp_path / "the pool's state", image=podman_lab["LAB_PODMAN_IMAGE"]) as driver:
        yield driver


@pytest.fixture
def kubernetes(namespace, tmp_path):
    driver = Driver(namespace.backend(), tmp_path, namespace.connections, image=BUSYBOX, workdir="/tmp")
    yield driver
    driver.observe()
    driver.backend.release({*driver.live, *driver.reports})
    driver.backend.close()


@pytest.fixture
def cloud_batch(stand_in, tmp_path):
    driver = Driver(CloudBatch(endpoint=stand_in.endpoint, plain_secrets=True), tmp_path)
    driver.warns_before_killing = driver.limits_memory = driver.removes_what_has_ended = False
    yield driver
    driver.backend.close()


@pytest.fixture(params=["host", "podman", "kubernetes", "cloud_batch"])
def driver(request):
    """Each backend in turn. To add one, name a fixture here that yields its `Driver`."""
    return request.getfixturevalue(request.param)

import pytest

from tests.backends.kubernetes.proxy import Proxy
from tests.backends.site import Site
from tests.support.kubernetes import BUSYBOX


@pytest.fixture
def site(namespace, tmp_path):
    site = Site(namespace.backend(), tmp_path, namespace.connections, image=BUSYBOX)
    site.start_controller()
    yield site
    try:
        site.cancel_everything()
        namespace.wait_until_empty()
    finally:
        site.stop_controller()


@pytest.fixture
def proxy(namespace):
    """Ask for it before `site`, whose controller then reaches the API through it."""
    with Proxy(namespace) as proxy:
        yield proxy

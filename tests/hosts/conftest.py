import pytest

from surefoot_harness.hosts import Hosts, why_not
from tests.support.machines import Machines


@pytest.fixture(scope="module")
def three_hosts(tmp_path_factory):
    if lack := why_not():
        pytest.skip(f"needs {lack}")
    with Hosts() as hosts:
        machines = Machines(hosts, tmp_path_factory.mktemp("machines"))
        try:
            machines.start()
            yield machines
        finally:
            machines.close()


@pytest.fixture
def machines(three_hosts):
    three_hosts.await_nodes()
    yield three_hosts
    three_hosts.hosts.heal()
    client = three_hosts.server.client
    for job in client.jobs():
        if not job["finished_at"]:
            print(three_hosts.server.describe(job), three_hosts.logs())
            client.wait(client.cancel(job), 60)

from dataclasses import replace

import pytest

from surefoot_harness.ray_cluster import RayCluster
from tests.support import mlp
from tests.support.jobs import Job, run
from tests.support.ray_attempts import RayDriver


class Site:
    """Three nodes of one logical GPU each. Each has a HOME of its own, and its name in NODE."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self._nodes = []
        self.nodes()
        self.driver = RayDriver(cluster, cluster.head.id)

    def add_node(self, **env):
        name = f"node{len(self.cluster.nodes)}"
        (home := self.folder / name).mkdir()
        node = self.cluster.add_node(4, 1, env={"NODE": name, **env}, worker_home=str(home))
        node.name, node.home = name, home
        return node

    def nodes(self):
        self._nodes = [node for node in self._nodes if not node.ended]
        self._nodes += [self.add_node() for _ in range(3 - len(self._nodes))]
        return self._nodes


class SpreadJob(Job):
    """In exact mode, with each worker on another node."""

    def __init__(self, site, digest, folder, script, workers, stops=(), change=None, **spec):
        self._digest, self._site = digest, site

        def begin(launch):
            return site.driver.begin(change(launch) if change else launch)

        super().__init__(folder, script, workers, stops, begin, exact=True, **spec)
        self.place(*site.nodes()[:workers])

    def place(self, *nodes):
        self.orders = replace(self.orders, nodes={node.id: 1 for node in nodes})

    def resume(self, workers):
        super().resume(workers)
        self.place(*self._site.nodes()[:workers])

    def losses(self):
        return [(event.worker, event.data["cause"]) for event in self.events("worker_lost")]

    def steps_redone(self):
        return [event.data["steps_redone"] for event in self.events("recovered")]

    def ends_undisturbed(self):
        assert self.succeed().digest == self._digest
        mlp.assert_matches_reference(self)

    def __exit__(self, kind, *_):
        super().__exit__()
        if kind is not None:
            print(self.story())


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    # Ray then takes some 20 s to call a node dead, and a test can tell that nobody waited for it.
    patient = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "20"}
    homes = tmp_path_factory.mktemp("homes")
    with RayCluster(env=patient, worker_home=str(homes)) as cluster:
        cluster.head.home = homes
        site = Site(cluster, homes)
        yield site
        site.driver.close()


@pytest.fixture(scope="package")
def digest(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), mlp.SCRIPT, exact=True).report.digest


@pytest.fixture
def spread(site, digest, tmp_path):
    return lambda *arguments, **more: SpreadJob(site, digest, tmp_path, *arguments, **more)

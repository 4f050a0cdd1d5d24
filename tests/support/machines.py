"""Three separate hosts, set up with the commands of docs/cluster.md."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from surefoot_harness.ray_cluster import clean_env
from surefoot_harness.server import Server
from surefoot_harness.waiting import until

PAGE = Path(__file__).parents[2] / "docs" / "cluster.md"
SUREFOOT = [sys.executable, "-P", "-m", "surefoot_api.cli"]


class Machine:
    """A host with a home folder of its own."""

    def __init__(self, host, folder):
        self.host, self.name, self.process = host, host.name, None
        self.home = folder / host.name / ".surefoot"
        self.home.mkdir(parents=True, mode=0o700)
        self.env = {**clean_env(), "HOME": str(self.home.parent)}
        self._log = self.home.with_name("node.log")

    def command(self, *words):
        return self.host.command(*SUREFOOT, *words)

    def run(self, *words):
        return subprocess.run(self.command(*words), env=self.env, capture_output=True, text=True)

    def start_node(self, *flags):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self.command("node", *flags), env=self.env, stdout=log, stderr=log
            )

    def log(self):
        return self._log.read_text()

    def stop_node(self):
        """Ctrl-C, twice."""
        while self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(1)
            except subprocess.TimeoutExpired:
                continue


class Machines:
    """A head with the server, and `n1` and `n2` with room for one worker each."""

    def __init__(self, hosts, folder):
        self.hosts, self.storage = hosts, folder / "shared"
        self.storage.mkdir()
        self.head = Machine(hosts.head, folder)
        self.n1, self.n2 = (Machine(hosts.add(), folder) for _ in range(2))
        page = PAGE.read_text().replace("10.0.0.5", hosts.head.address)
        self.commands = re.findall("^surefoot .*", page.replace("/shared", str(self.storage)), re.M)
        env = {**self.head.env, "SUREFOOT_SETTLE_TIME": "0"}
        self.server = Server(self.head.home, *self._flags("server"), env=env)

    def _flags(self, start):
        return next(it for it in self.commands if it.startswith(f"surefoot {start}")).split()[2:]

    def start(self):
        self.start_head()
        until((self.head.home / "cluster-token").exists, describe=self.head.log)
        for machine in (self.n1, self.n2):
            shutil.copy(self.head.home / "cluster-token", machine.home)
            self.join(machine)
        self.server.start()
        self.await_nodes()

    def start_head(self):
        self.head.start_node(*self._flags("node --head"))

    def join(self, machine):
        machine.start_node(*self._flags("node --join"), "--cpus", 1, "--gpus", 0)

    def nodes(self):
        """Those that answer, by host name."""
        found = self.server.client.cluster()["nodes"]
        return {node["hostname"]: node for node in found if not node["unreachable"]}

    def await_nodes(self):
        until(lambda: len(self.nodes()) == 3, describe=self.logs)

    def of(self, worker):
        names = {node["id"]: name for name, node in self.nodes().items()}
        return getattr(self, names[worker["node"]])

    def logs(self):
        return "\n".join(f"{it.name}:\n{it.log()}" for it in (self.head, self.n1, self.n2))

    def close(self):
        self.server.close()
        for machine in (self.n1, self.n2, self.head):
            machine.stop_node()

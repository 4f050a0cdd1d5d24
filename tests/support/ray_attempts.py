"""Supervisors and workers on real Ray, for `Job(..., begin=driver.begin)`.

Run as a script, this is the driver: it answers pickled requests on its standard input.
"""

import os
import pickle
import subprocess
import sys
import time


class RayDriver:
    def __init__(self, cluster, node):
        self.node = node
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, cluster.address],
            env=cluster.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def ask(self, *request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def begin(self, launch):
        return RayAttempt(self, launch)

    def close(self):
        self._process.kill()
        self._process.communicate()


class RayAttempt:
    def __init__(self, driver, launch):
        self.node = driver.node
        self._driver, self._name = driver, (launch.job_id, launch.attempt)
        driver.ask("start", self._name, launch)

    def sync(self, orders):
        return self._driver.ask("sync", self._name, orders)

    def close(self):
        self._driver.ask("end", self._name, None)


def _serve(address):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from surefoot_actors.supervisor import SupervisorActor

    ray.init(address=address, logging_level="ERROR")
    (head,) = (n["NodeID"] for n in ray.nodes() if "node:__internal_head__" in n["Resources"])
    on_head = NodeAffinitySchedulingStrategy(head, soft=False)
    supervisors = {}
    while True:
        verb, name, argument = pickle.load(sys.stdin.buffer)
        reply = None
        if verb == "start":
            supervisors[name] = SupervisorActor.options(scheduling_strategy=on_head).remote(
                argument
            )
        elif verb == "sync":
            time.sleep(0.05)  # the pace of polling
            reply = ray.get(supervisors[name].sync.remote(argument))
        elif verb == "available":
            reply = ray.available_resources()
        elif name in supervisors:
            ray.kill(supervisors.pop(name))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])

"""A job in this very process."""

import os
import sys
from pathlib import Path

from surefoot.gpus import UnusableGpu
from surefoot.jobs.spec import JobSpec
from surefoot.workers.code import enter
from surefoot.workers.process import keep_freed_memory
from surefoot.workers.script import describe_failure, run_script


def run_alone(spec: JobSpec, code: Path, output: Path) -> int:
    """Prints the weights' digest last, and returns an exit status."""
    output = output.resolve()
    os.environ.update({"OMP_NUM_THREADS": str(spec.resources.threads), **spec.env})
    keep_freed_memory()
    # torch reads the environment as it loads.
    from surefoot.adapters.imports import adapting
    from surefoot.training.config import Config
    from surefoot.training.local import LocalSession, local_config
    from surefoot.training.run import hosting
    from surefoot.training.state.divergence import require_finite_weights

    settings = Config.settings_in(spec)
    try:
        config = local_config(gpus=spec.resources.gpu, output_dir=output, **settings)
    except UnusableGpu as error:
        print(error, file=sys.stderr)
        return 1
    config.configure_torch()
    session = LocalSession(config)
    import_paths = enter(spec, code)
    try:
        with hosting(session):
            with adapting(session, spec):
                run_script(spec, import_paths, output)
            session.close_loop()
            require_finite_weights(session.state)
    except Exception as error:
        print(describe_failure(error)[1], end="", file=sys.stderr)
        return 1
    if session.state.tracked.objects:
        print(f"digest {session.state.tracked.refreshed().digest()}")
    return 0

"""One training script, laid out as real projects are."""

import yaml

from tests.support.folders import write

LIBRARY = "WIDTH = 4\n"
SCRIPT = """
import sys, torch, surefoot
from {package}.sizes import WIDTH

run = surefoot.init()
x = torch.randn(32, WIDTH)
model = torch.nn.Linear(WIDTH, 1)
run.track(model=model)
data = torch.utils.data.TensorDataset(x)
for step in run.steps(data, batch_size=4, micro_batch_size=2, epochs=3):
    model.zero_grad()
    step.backward(lambda batch: model(batch[0]).square().mean())
    with torch.no_grad():
        model.weight -= 0.1 * model.weight.grad
print("ran", __name__, *sys.argv[1:])
"""
PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "mynet"
version = "1.0"
"""
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # with the setuptools that is here

_TRAIN = SCRIPT.format(package="mynet")
_SRC = {"src/mynet/__init__.py": "", "src/mynet/sizes.py": LIBRARY, "scripts/train.py": _TRAIN}
_PROJECT = _SRC | {"pyproject.toml": PYPROJECT}
_PACKAGE = {"mynet/__init__.py": "", "mynet/sizes.py": LIBRARY}
_IN_SCRIPTS = "scripts/train.py --x 1"

# Each is its files and its spec.
PLAIN = {
    "src": (_PROJECT, {"entrypoint": _IN_SCRIPTS}),
    "PYTHONPATH": (_SRC, {"entrypoint": _IN_SCRIPTS, "env": {"PYTHONPATH": "src"}}),
    "-m": (
        _PACKAGE | {"mynet/train.py": SCRIPT.format(package="")},
        {"entrypoint": "python -m mynet.train --x 1"},
    ),
    "-m of a package in src": (
        _PROJECT | {"src/mynet/__main__.py": SCRIPT.format(package="")},
        {"entrypoint": "python -m mynet --x 1"},
    ),
    "-u": (_PACKAGE | {"train.py": _TRAIN}, {"entrypoint": "python -u train.py --x 1"}),
}
INSTALLED = {
    line: (
        # Only an install finds it there.
        {name.replace("src/", "lib/"): text for name, text in _SRC.items()}
        | {"pyproject.toml": PYPROJECT + '[tool.setuptools]\npackage-dir = {"" = "lib"}\n'}
        | {"requirements.txt": "# for training\r\n-r more/base.txt\r\n", "more/base.txt": "-e ."},
        {"entrypoint": _IN_SCRIPTS, "pip": [line], "env": OFFLINE},
    )
    for line in (".", "-e .", "-r requirements.txt")
}


def lay_out(folder, files, spec):
    """Returns the spec's file."""
    spec = {"exact": True, "resources": {"cpu": 1, "gpu": 0}, **spec}
    return write(folder, files | {"job.yaml": yaml.safe_dump(spec)}) / "job.yaml"

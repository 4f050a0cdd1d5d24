"""Imported by a process from which workers are forked: it does their slow imports once."""

import gc
from importlib import import_module

from surefoot import gpus

gc.disable()
import_module("surefoot.workers.elastic.main")
# The first optimiser imports this. It may look for CUDA, after which no fork could use a GPU.
if not import_module("torch").backends.cuda.is_built() or gpus.ruled_out():
    import_module("torch._dynamo")
gc.freeze()  # or each fork's first collection would copy every page
gc.enable()

# The examples' tests install these wheels through `pip:`, and load this model, without a network.
if [ ! -f .tools/huggingface/complete ]; then
  # Only what .venv lacks, which leaves out torch.
  .venv/bin/pip install --quiet --dry-run --report - --constraint constraints.txt \
    transformers==5.27.1 accelerate==1.16.0 |
    .venv/bin/python -c '
import json, sys
for package in json.load(sys.stdin)["install"]:
    print("{name}=={version}".format(**package["metadata"]))' |
    xargs .venv/bin/pip download --quiet --no-deps --dest .tools/huggingface/wheels
  HF_HOME=.tools/huggingface HF_HUB_DISABLE_XET=1 .venv/bin/python -c '
from huggingface_hub import snapshot_download
files = ["*.json", "*.txt", "model.safetensors"]
snapshot_download("distilbert/distilgpt2", allow_patterns=files, ignore_patterns=["*/*"])'
  touch .tools/huggingface/complete
fi

# The examples' tests load this model without a network.
if [ ! -f .tools/huggingface/complete ]; then
  HF_HOME=.tools/huggingface HF_HUB_DISABLE_XET=1 .venv/bin/python -c '
from huggingface_hub import snapshot_download
files = ["*.json", "*.txt", "model.safetensors"]
snapshot_download("distilbert/distilgpt2", allow_patterns=files, ignore_patterns=["*/*"])'
  touch .tools/huggingface/complete
fi

"""The pretrained models that tests of speculative decoding use.

On a machine with no network, set MOEFUSE_CHECKPOINTS to a folder that holds them as `gpt2` and
`distilgpt2`.
"""

import os
from pathlib import Path


def _locate(name):
    folder = os.environ.get("MOEFUSE_CHECKPOINTS")
    return str(Path(folder, name.rpartition("/")[2])) if folder else name


TARGET = _locate("openai-community/gpt2")
DRAFT = _locate("distilbert/distilgpt2")

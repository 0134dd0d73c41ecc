"""The perplexity of a pretrained model in each format of `quantize`, against the dense one.

python -m benchmarks.perplexity [--model ID] [--device cuda] [FORMAT ...]

The text is the prose of the manual of moefuse 0.5, which no model has read. Calibration is on
the licence.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch.nn import functional

import moefuse
from moefuse.quantization.layers import layers_in
from moefuse.quantization.schemes import SCHEMES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT, CALIBRATION = Path(__file__).with_suffix(".txt"), Path(__file__).parents[1] / "LICENSE"
WINDOW = 512


class Result(NamedTuple):
    bits: float  # for each weight of the experts, with scales
    perplexity: float
    rise: float  # over the dense model's, as a share of it
    uncertainty: float  # the standard error of that, from the tokens' own differences


class Trial:
    def __init__(self, name=MODEL, device="cpu"):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.model, self.tokenizer = (
            model.to(device),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        self.text, self.calibration = self.windows(TEXT, 6), self.windows(CALIBRATION, 2)
        self.dense = self.losses(self.model)

    def windows(self, path, count):
        words = " ".join(path.read_text(encoding="utf-8").split())
        ids = self.tokenizer(words, return_tensors="pt").input_ids[0]
        return ids[: count * WINDOW].view(count, WINDOW).to(self.model.device)

    @torch.no_grad()
    def losses(self, model):
        logits = model(self.text, use_cache=False).logits
        pairs = zip(logits[:, :-1], self.text[:, 1:], strict=True)
        return torch.cat(
            [functional.cross_entropy(a.float(), b, reduction="none") for a, b in pairs]
        )

    def run(self, format):
        model = copy.deepcopy(self.model, {id(each): each for each in self.model.parameters()})
        calibration = [self.calibration] if SCHEMES[format].needs_calibration else None
        moefuse.quantize(model, format, calibration)
        stacks = [stack for layer in layers_in(model) for stack in layer.held().values()]
        bits = 8 * sum(tensor.nbytes for stack in stacks for tensor in stack.buffers())
        losses = self.losses(model)
        added = losses - self.dense
        return Result(
            bits / sum(stack.shape.numel() for stack in stacks),
            losses.mean().exp().item(),
            added.mean().expm1().item(),
            added.std().item() / math.sqrt(len(added)),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", choices=SCHEMES, metavar="FORMAT")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    trial = Trial(arguments.model, arguments.device)
    print(f"dense: {trial.dense.mean().exp():.3f} over {len(trial.dense)} tokens", flush=True)
    for format in arguments.formats or SCHEMES:
        bits, perplexity, rise, uncertainty = trial.run(format)
        outcome = f"{perplexity:.3f}, {rise:+.2%} ± {uncertainty:.2%}"
        print(f"{format}: {outcome}, at {bits:.2f} bits", flush=True)


if __name__ == "__main__":
    main()

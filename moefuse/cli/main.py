"""Arguments, and the commands that only call the library."""

import argparse
import importlib.util
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

import moefuse
from moefuse.cli.shapes import DEFAULT_SHAPES, DEFAULT_TOKENS, SHAPES
from moefuse.ir.device import REFERENCE_DEVICES

MAX_TOKENS = 2**20
DTYPES = ["bfloat16", "float16", "float32"]
BUCKETS = [2**power for power in range(15)]


def token_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MAX_TOKENS:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {MAX_TOKENS}, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moefuse", description=moefuse.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    model_help = "a Hugging Face model id or folder; only its config is read"
    commands.add_parser("demo", help="compile a small MoE model and check it against eager")

    explain = commands.add_parser("explain", help="show what is fused in a model, and the plans")
    dump = commands.add_parser("dump", help="write a model's graphs, plans, kernels and PTX")
    for command in (explain, dump):
        command.add_argument("model", help=model_help)
        command.add_argument("--tokens", type=token_count, default=8, help="default: %(default)s")
        command.add_argument("--dtype", choices=DTYPES, default="bfloat16")
        command.add_argument("--arch", choices=REFERENCE_DEVICES, help="default: sm_90")
    dump.add_argument("directory", type=Path, help="new or empty")

    bench = commands.add_parser("bench", help="time MoE layers beside Inductor and the floor")
    subject = bench.add_mutually_exclusive_group()
    subject.add_argument("model", nargs="?", help=model_help)
    subject.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    subject.add_argument("--load", type=Path, help="show a file of --json, and time nothing")
    bench.add_argument("--tokens", nargs="+", type=token_count, default=DEFAULT_TOKENS)
    bench.add_argument("--routing", choices=["even", "zipf"], default="even")
    bench.add_argument("--json", type=Path, help="also write every figure to this file")
    bench.add_argument("--plot", type=Path, help="also draw time over the floor, as .svg or .png")
    bench.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE[,...]",
        help="add a column for moefuse with these options; may be repeated",
    )
    bench.add_argument("--no-inductor", action="store_true", help="leave out Inductor's columns")

    tune = commands.add_parser("tune", help="time candidate tactics, and store the winners")
    subject = tune.add_mutually_exclusive_group(required=True)
    subject.add_argument("model", nargs="?", help=model_help)
    subject.add_argument("--shapes", nargs="+", choices=SHAPES)
    tune.add_argument(
        "--tokens", nargs="+", type=token_count, default=BUCKETS, help="default: 1 2 4 ... 16384"
    )
    tune.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    tune.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option that the model will be compiled with; may be repeated",
    )
    return parser


def _inspect(arguments: argparse.Namespace) -> None:
    from moefuse.cli.layers import Layers
    from moefuse.cli.models import model_without_weights, text_inputs

    model = model_without_weights(arguments.model, getattr(torch, arguments.dtype), packed=True)
    layers = Layers(moefuse.prepare(model), text_inputs(model, arguments.tokens))
    options = {"arch": arguments.arch}
    if arguments.command == "explain":
        print(layers.explain(options), layers, sep="\n\n")
    else:
        print(layers.dump(arguments.directory, options), layers, sep="\n\n")
        print(f"\nWritten to {arguments.directory}")


def _run(arguments: argparse.Namespace) -> None:
    # The commands import transformers, which is slow, so `--help` does without them.
    if arguments.command == "demo":
        from moefuse.cli.demo import demo

        demo()
    elif arguments.command == "bench":
        from moefuse.cli.bench import bench

        bench(arguments)
    elif arguments.command == "tune":
        from moefuse.cli.tune import tune

        tune(arguments)
    else:
        _inspect(arguments)


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if importlib.util.find_spec("transformers") is None:
        parser.exit(1, "moefuse: the commands need transformers: install the `cli` extra\n")
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
    try:
        with torch.no_grad():
            _run(arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"moefuse {arguments.command}: {error}\n")

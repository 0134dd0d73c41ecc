"""`moefuse demo`: compile a small Qwen3-MoE, and check it against eager."""

import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import moefuse
from moefuse.cli.models import build_model
from moefuse.report import table_text
from moefuse.runtime.loader import interpreting
from moefuse.timing import capture, race


def _model(device: str) -> Any:
    hidden, width, experts, top_k = (1024, 512, 64, 8) if device == "cuda" else (64, 32, 8, 2)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=256,
        initializer_range=hidden**-0.5,  # so that the experts have a large part in the result
    )
    return build_model(config, torch.bfloat16 if device == "cuda" else torch.float32, device)


def _compile(model: Any, ids: torch.Tensor) -> Callable[..., Any]:
    if ids.is_cuda or shutil.which(os.environ.get("CXX", "g++")):
        return torch.compile(model, backend="moefuse")
    print("Inductor needs a C++ compiler, so the layers around the experts run eagerly.")
    return moefuse.fuse(torch.export.export(model, (ids,)))


def _compare(model: Any, tokens: int) -> tuple[list[str], bool]:
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    compiled, expected = _compile(model, ids), model(ids).logits.float()
    errors = (compiled(ids).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    # In bf16, a rounding can send a token to another expert, so one token proves little.
    error = errors.median() if ids.is_cuda else errors.max()
    row = [str(tokens), f"{error:.1e}"]
    if ids.is_cuda:
        times = race({each: capture([lambda f=each: f(ids)] * 4) for each in (model, compiled)})
        row += [f"{time:.0f}" for time in times.values()]
    return row, bool(error < (5e-2 if ids.is_cuda else 1e-4))


def demo() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not interpreting():
        # Triton reads this variable when it is imported, which has happened.
        command = [sys.executable, "-m", "moefuse", "demo"]
        os.execve(sys.executable, command, os.environ | {"TRITON_INTERPRET": "1"})
    torch.manual_seed(0)
    model = _model(device)
    report = moefuse.explain(model, torch.zeros(1, 8, dtype=torch.long, device=device))
    where = torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter (no GPU)"
    print(
        f"A Qwen3-MoE with random weights: {report}\n\nCompiling, to run on {where} ...", flush=True
    )

    rows, agreed = zip(
        *(_compare(model, n) for n in ([8, 512] if device == "cuda" else [8])), strict=True
    )
    timings = ["eager, µs", "moefuse, µs"] if device == "cuda" else []
    print(f"\n{table_text(['tokens', 'relative error of the logits', *timings], rows)}\n")
    if not report.fused or not all(agreed):
        sys.exit("The compiled model does not match eager.")
    print("The generated kernels match eager.")

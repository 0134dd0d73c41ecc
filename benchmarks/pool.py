"""The adapter pool on Qwen3-30B-A3B's shapes: its size, the time to load, and its cost on the host.

python -m benchmarks.pool
"""

import json
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

import moefuse
from moefuse.integrations.adapters import adapters_for

RANK = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def unwritten_model():
    """No weight is read, so on a CPU its 57 GiB stay virtual."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to_empty(device=DEVICE).eval()


def attention(layer):
    shapes = {name: getattr(layer.self_attn, name).weight.shape for name in ATTENTION}
    return {f"self_attn.{name}": (RANK, *shape) for name, shape in shapes.items()}


def stacked(layer):
    experts, hidden, width = layer.mlp.experts.down_proj.shape
    return attention(layer) | {
        "mlp.experts.base_layer": (experts * 2 * RANK, 2 * width, hidden),
        "mlp.experts": (experts * RANK, hidden, width),
    }


def for_each_expert(layer):
    experts, hidden, width = layer.mlp.experts.down_proj.shape
    shapes = dict(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))
    return attention(layer) | {
        f"mlp.experts.{expert}.{name}": (RANK, *shape)
        for expert in range(experts)
        for name, shape in shapes.items()
    }


CONFIGS = {
    attention: {},
    stacked: dict(
        target_parameters=["gate_up_proj", "down_proj"], rank_pattern={"gate_up_proj": 2 * RANK}
    ),
    for_each_expert: dict(target_modules=[*ATTENTION, "gate_proj", "up_proj", "down_proj"]),
}


def save(model, layout, folder):
    """In fp32, as PEFT does."""
    tensors = {}
    for number, layer in enumerate(model.model.layers):
        for name, (rank, outputs, inputs) in layout(layer).items():
            prefix = f"base_model.model.model.layers.{number}.{name}"
            tensors[f"{prefix}.lora_A.weight"] = torch.full((rank, inputs), 0.01)
            tensors[f"{prefix}.lora_B.weight"] = torch.full((outputs, rank), 0.01)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", peft_version="0.22.0", r=RANK, target_modules=ATTENTION)
    (folder / "adapter_config.json").write_text(json.dumps(config | CONFIGS[layout]))
    return len(tensors), sum(tensor.nbytes for tensor in tensors.values())


def time_loading(pool):
    for layout in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            tensors, size = save(pool.model, layout, Path(folder))
            runs = timeit.repeat(lambda: pool.load("tuned", folder), number=1, repeat=3)
        print(
            f"load {layout.__name__}: {tensors} tensors, {size / 2**20:.0f} MiB, {min(runs):.2f} s"
        )


def show(name, call):
    seconds = min(timeit.repeat(call, timer=time.process_time, number=1000, repeat=7)) / 1000
    print(f"{name}: {seconds * 1e6:.1f} µs")


def time_host(pool, rows=8):
    """The pool's own share of a decode step: the operators are left out."""
    names, body = ["tuned", None] * (rows // 2), pool.model.model
    show("assign, padded", lambda: pool.assign(names))
    show("assign, packed", lambda: pool.assign(names, [1] * rows))
    layer, x = body.layers[0], torch.empty(rows, 1, body.config.hidden_size, device=DEVICE)

    def time_layers(_):
        with mock.patch("moefuse.pool.layers.lora_linear", lambda x, *_, **__: x):
            show("a linear layer", lambda: layer.self_attn.q_proj.forward(x))
        show("a layer of experts", lambda: adapters_for(layer.mlp.experts, rows, None))

    with mock.patch.object(body, "forward", time_layers):
        body(x)
    with (
        mock.patch.object(body, "forward", lambda _: None),
        mock.patch.object(pool.model, "forward", lambda x: body(x)),
    ):
        show("a call of the model", lambda: pool.model(x))


@torch.no_grad()
def main():
    model = unwritten_model()
    for targets in (ATTENTION, None):
        pool = moefuse.AdapterPool(model, slots=1, max_rank=RANK, targets=targets)
        print(f"targets={targets}: {pool}")
        if targets:
            pool.detach()
    time_loading(pool)
    time_host(pool)


if __name__ == "__main__":
    main()

"""Tiny checkpoints in published formats, packed by the formats' own libraries.

A packer takes a dense weight. It gives the tensors to store, and the weight that they stand for.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import DEVICE

EXPERTS = 3  # all are chosen, so no rounding can change the routing
QUANTIZED = r"(_proj|\.w\d)\.weight$"
EXTRAS = {
    "deepseek_v3": {
        **dict(n_routed_experts=EXPERTS, first_k_dense_replace=0, n_group=1, topk_group=1),
        **dict(q_lora_rank=None, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16),
        "v_head_dim": 32,
    },
    "nemotron_h": {"n_routed_experts": EXPERTS, "layers_block_type": ["moe"]},
}


def tiny_config(family="qwen3_moe", hidden=128, width=128, layers=1):
    return transformers.AutoConfig.for_model(
        family,
        hidden_size=hidden,
        intermediate_size=width,
        moe_intermediate_size=width,
        num_local_experts=EXPERTS,
        num_experts_per_tok=EXPERTS,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 16,
        num_key_value_heads=hidden // 16,
        head_dim=16,
        vocab_size=64,
        use_cache=False,
        **EXTRAS.get(family, {}),
    )


@dataclass
class Checkpoint:
    config: transformers.PretrainedConfig
    settings: dict  # its quantization_config
    tensors: dict
    dequantized: dict

    @staticmethod
    def random(pack, settings, chosen=QUANTIZED, **sizes):
        config = tiny_config(**sizes)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        shapes = revert_weight_conversion(model, model.state_dict())
        dense = {key: torch.randn(each.shape) for key, each in shapes.items()}
        tensors = {}
        for key, weight in dense.items():
            if weight.dim() > 1:  # up is ten times gate, and so are its scales
                weight *= config.hidden_size**-0.5 * (0.3 if "gate_proj" in key else 1)
                weight *= 3 if re.search(r"\d\.up_proj", key) else 1
            parts = {"weight": weight}
            if re.search(chosen, key):
                parts, dense[key] = pack(weight)
            for part, tensor in parts.items():
                bare = key + part.removeprefix("weight")
                tensors[key.removesuffix("weight") + part if "weight" in key else bare] = tensor
        return Checkpoint(config, settings, tensors, dense)

    def save(self, folder, shards=2):
        """A weight's tensors are spread over the shards."""
        text = {**self.config.to_dict(), "quantization_config": self.settings}
        (folder / "config.json").write_text(json.dumps(text))
        names = [f"part{n}.safetensors" for n in range(shards)] or ["model.safetensors"]
        where = {key: names[n % len(names)] for n, key in enumerate(self.tensors)}
        for name in names:
            own = {
                key: self.tensors[key].contiguous().clone() for key in where if where[key] == name
            }
            save_file(own, folder / name, {"format": "pt"})
        if shards:
            index = json.dumps({"metadata": {}, "weight_map": where})
            (folder / "model.safetensors.index.json").write_text(index)
        return folder

    def reference(self):
        """The dense model in fp64."""
        return (
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
            .from_pretrained(
                None,
                config=self.config,
                state_dict=self.dequantized,
                dtype=torch.float64,
                experts_implementation="eager",
            )
            .to(DEVICE)
        )


def fp8(block=(128, 128), scale_fmt="float", activation_scheme="dynamic"):
    """transformers packs whole blocks only, so a weight is padded for it."""
    config = transformers.FineGrainedFP8Config(activation_scheme, block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(weight):
        rows, depth = weight.shape[-2:]
        high, deep = block or (rows, depth)
        padded = functional.pad(weight, (0, -depth % deep, 0, -rows % high))
        padded *= torch.rand(padded.shape[-2] // high, 1).add(0.1).repeat_interleave(high, 0)
        codes, scale = Fp8Quantize(quantizer).convert({"x.weight": padded}).values()
        dense = Fp8Dequantize(quantizer)._dequantize_one(codes, scale, torch.float32)
        parts = {"weight": codes[..., :rows, :depth], "weight_scale_inv": scale}
        if activation_scheme == "static":
            parts["activation_scale"] = torch.tensor(0.03)
        return parts, dense[..., :rows, :depth]

    return pack, json.loads(config.to_json_string(use_diff=False))


def _random_fp4(*shape):
    """transformers reads FP4, and cannot write it without further kernels."""
    *lead, depth = shape
    blocks = torch.randint(256, (*lead, depth // 32, 16), dtype=torch.uint8)
    return blocks, torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)


def mxfp4():
    def pack(weight):
        blocks, scales = _random_fp4(*weight.mT.shape)
        dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"weight_blocks": blocks, "weight_scales": scales}, dense

    return pack, {"quant_method": "mxfp4"}


def fp4_experts():
    """As DeepSeek-V4 stores them."""

    def pack(weight):
        blocks, scales = _random_fp4(*weight.shape)
        codes, scales = blocks.flatten(1).view(torch.int8), scales.view(torch.float8_e8m0fnu)
        dense = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, dense

    return pack, {**fp8(scale_fmt="ue8m0")[1], "expert_dtype": "fp4"}


def compressed_tensors(preset, layers=None, **weights):
    """`layers` gets the library's own layers, which round their inputs too."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**{**scheme.weights.model_dump(), **weights})

    def calibrate(layer, name, arguments, low, high):
        overall = None
        if hasattr(layer, f"{name}_global_scale"):
            overall = generate_gparam(low.min(), high.max())
            getattr(layer, f"{name}_global_scale").copy_(overall)
        if hasattr(layer, f"{name}_scale"):
            found = calculate_qparams(low, high, arguments, overall)
            for part, value in zip(("scale", "zero_point"), found, strict=True):
                target = getattr(layer, f"{name}_{part}")
                target.copy_(value.view(target.shape))

    def pack(weight):
        layer = _linear(weight)
        quantization.initialize_module_for_quantization(layer, scheme)
        (rows, depth), arguments = weight.shape, scheme.weights
        block = arguments.block_structure or (1, arguments.group_size or depth)
        block = (rows, depth) if arguments.strategy == "tensor" else block
        high = functional.max_pool2d(weight[None], block, ceil_mode=True)[0]
        low = -functional.max_pool2d(-weight[None], block, ceil_mode=True)[0]
        calibrate(layer, "weight", arguments, low, high)
        if scheme.input_activations:
            bound = torch.tensor([3.0])  # it clips, so a wrong static scale shows
            calibrate(layer, "input", scheme.input_activations, -bound, bound)
        compress_module(layer)
        parts = dict(layer.state_dict())
        decompress_module(layer)
        if layers is not None:
            layers.append(layer.float())
        return parts, layer.weight.float()

    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    return pack, config.model_dump(mode="json")


def _grid_points(weight, bits, group, sym):
    """A weight that can be packed without rounding, and its scales and zero points."""
    rows, depth = weight.shape
    group = depth if group == -1 else group
    scale = torch.randint(4, 8, (rows, depth // group)) * 2.0 ** -(bits + 4)
    zero = torch.randint(2**bits, scale.shape)
    zero[2] = 0  # from which GPTQ's first format borrows
    zero = zero.fill_(2 ** (bits - 1)) if sym else zero
    codes = torch.randint(2**bits, (rows, depth // group, group))
    return ((codes - zero[..., None]) * scale[..., None]).flatten(1), scale, zero.float()


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.copy_(weight)
    return layer


def gptq_settings(bits, group, sym, version):
    fields = dict(bits=bits, group_size=group, sym=sym, checkpoint_format=version)
    return {"quant_method": "gptq", "desc_act": False, **fields}


def gptq(bits, group, sym, version):
    pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(weight):
        weight, scale, zero = _grid_points(weight, bits, group, sym)
        rows, depth = weight.shape
        layer = TorchLinear(bits, group, sym, False, depth, rows)
        layer.pack_original(_linear(weight), scale, zero, layer.g_idx)
        dense = layer.dequantize_weight().T.float()
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=None))
        return {k: getattr(layer, k) for k in ("qweight", "qzeros", "scales", "g_idx")}, dense

    return pack, gptq_settings(bits, group, sym, version)


def awq_settings(group):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}


def awq(group):
    pytest.importorskip("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(weight):
        weight, scale, zero = _grid_points(weight, 4, group, sym=False)
        layer = WQLinear_GEMM.from_linear(_linear(weight), 4, group, False, scale.T, zero.T)
        parts = {k: getattr(layer, k).cpu() for k in ("qweight", "qzeros", "scales")}
        return parts, dequantize_gemm(*parts.values(), 4, group).T.float()

    return pack, awq_settings(group)


RECORDINGS = Path(__file__).parent / "stored" / "packed_weights.safetensors"
RECORDED = {
    "gptq_4": (gptq, gptq_settings, (4, 32, False, "gptq")),
    "gptq_8": (gptq, gptq_settings, (8, 32, False, "gptq")),
    "gptq_v2": (gptq, gptq_settings, (4, 32, False, "gptq_v2")),
    "gptq_sym": (gptq, gptq_settings, (4, 32, True, "gptq")),
    "awq": (awq, awq_settings, (32,)),
}


def record():
    """One weight in each format whose library is heavy. Save it as `RECORDINGS` to renew those."""
    found = {}
    for name, (packer, _, arguments) in RECORDED.items():
        torch.manual_seed(0)
        parts, dense = packer(*arguments)[0](torch.empty(32, 64))
        parts = {**parts, "dense": dense.half()}
        found |= {f"{name}.{part}": each.contiguous() for part, each in parts.items()}
    return found


def recorded(name):
    """It tiles the recorded weight, which needs no knowledge of the packing."""
    _, settings, arguments = RECORDED[name]
    found = {
        key.split(".")[1]: each
        for key, each in load_file(RECORDINGS).items()
        if key.startswith(f"{name}.")
    }

    def pack(weight):
        (rows, depth), factor = weight.shape, 2.0 ** torch.randint(-2, 2, ()).item()
        down, along = rows // 32, depth // 64
        parts = {part: found[part].repeat(along, down) for part in ("qweight", "qzeros", "scales")}
        parts["scales"] *= factor
        if "g_idx" in found:
            parts["g_idx"] = torch.arange(depth, dtype=torch.int32) // 32
        return parts, found["dense"].float().repeat(down, along) * factor

    return pack, settings(*arguments)

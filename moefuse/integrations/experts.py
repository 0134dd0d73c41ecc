"""The experts implementation "moefuse". Importing this registers it with transformers 5."""

import copy
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import Module, Parameter, functional
from transformers.activations import SiLUActivation
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import (
    ALL_EXPERTS_FUNCTIONS,
    ExpertsInterface,
    _default_apply_gate,
)

from moefuse.integrations.adapters import IMPLEMENTATION as NAME
from moefuse.integrations.adapters import Adapters, adapters_for, late_adapters_error, unfused_error
from moefuse.integrations.fp8_experts import fp8_stack, is_fp8_experts
from moefuse.ir.device import check_device_type
from moefuse.ir.spec import COMPUTE_DTYPES, Operands
from moefuse.ops.experts import run_experts
from moefuse.ops.packed import record_packed
from moefuse.ops.planning import (
    CannotFuse,
    Settings,
    plan_call,
    warn_unfused,
)
from moefuse.ops.quantized import Quantized
from moefuse.ops.tape import Recording, record
from moefuse.quantization.stack import QuantizedStack
from moefuse.runtime.operator import needs_gradients, warn_of_gradients
from moefuse.torch_internals import runs_only_forward

# What a user's code raises on meeting a stand-in, where it expects a tensor.
_MISUSES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class Origin:
    """What a module ran before it was prepared, and runs still for a call that cannot be fused.

    A prepared module holds one, so unpickling it registers the implementation.
    """

    implementation: str = "grouped_mm"
    owner: Any = None  # the class that has the eager forward
    options: dict[str, Any] = field(default_factory=dict)

    def __call__(self, module: Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self.implementation == "eager":
            return self.owner.forward.__wrapped__(module, x, ids, weights)
        return ALL_EXPERTS_FUNCTIONS[self.implementation](module, x, ids, weights)


_BY_NAME_ALONE = Origin()  # for experts_implementation="moefuse" without `prepare`


def origin_of(module: Module) -> Origin:
    return getattr(module, "moefuse_origin", _BY_NAME_ALONE)


def dispatching_class(module: Module) -> type | None:
    """The class whose forward asks an experts interface that has our implementation."""
    for each in type(module).__mro__:
        forward = vars(each).get("forward")
        if inspect.isfunction(forward) and hasattr(forward, "__wrapped__"):
            held = [cell.cell_contents for cell in forward.__closure__ or ()]
            if any(isinstance(value, ExpertsInterface) and NAME in value for value in held):
                return each
    return None


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _stacks(module: Any) -> tuple[Any, Any]:
    """Both are tensors, or both are `QuantizedStack`s."""
    return module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj


def _quantized(module: Any) -> list[Quantized] | None:
    if isinstance(module.down_proj, QuantizedStack):
        return [stack.quantized for stack in _stacks(module)]
    if is_fp8_experts(module):
        return [fp8_stack(module, name) for name in stack_names(module)]
    return None


def _biases(module: Any) -> tuple[Tensor | None, Tensor | None]:
    if not module.has_bias:
        return None, None
    up_bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
    return up_bias, module.down_proj_bias


_SWIGLU = record(lambda gate, up: functional.silu(gate) * up, 2)
_SILU_FORWARDS = (torch.nn.SiLU.forward, SiLUActivation.forward)


def _is_stock_swiglu(module: Any) -> bool:
    """Whether its gating is the libraries' own code, which reads nothing that could change."""
    if getattr(module._apply_gate, "__func__", None) is not _default_apply_gate:
        return False
    function = module.act_fn
    forward = getattr(getattr(function, "forward", None), "__func__", None)
    return forward in _SILU_FORWARDS and runs_only_forward(function)


def _activation(module: Any, down: Tensor | Quantized) -> tuple[Recording, str]:
    """Recorded on every call, since it may read any attribute. Its tape is the key to the plan."""
    if getattr(module, "has_post_expert_norm", False):
        raise CannotFuse("it normalises each expert's output")
    try:
        if module.has_gate and not torch.compiler.is_compiling() and _is_stock_swiglu(module):
            return _SWIGLU, "gate_first"
        if not module.has_gate:
            return record(module.act_fn, 1), "gate_first"
        width = int(guard_scalar(down.shape[1 if module.is_transposed else 2]))
        return record_packed(module._apply_gate, width)
    except _MISUSES as failure:
        reason = f"{failure.args[0]}" if failure.args else "its activation needs real tensors"
    raise CannotFuse(reason)  # Dynamo cannot trace `raise ... from`


def _check_dense(stack: Tensor, x: Tensor) -> None:
    # An export swaps the parameters for fakes. Under Dynamo, `is_exporting` is always true.
    exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    faked = exporting and type(stack) is type(x)
    if type(stack) not in (Tensor, Parameter) and not faked:
        raise CannotFuse(f"its weights are of type {type(stack).__name__}, and not plain tensors")
    if stack.dtype not in COMPUTE_DTYPES:
        raise CannotFuse(f"its weights are {stack.dtype}: use bfloat16, float16 or float32")


def _as_call(
    module: Any, origin: Origin, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Operands[Any], Settings]:
    (up, down), (up_bias, down_bias) = _stacks(module), _biases(module)
    quantized = _quantized(module)
    if quantized is None:
        _check_dense(up, x)
        _check_dense(down, x)
    check_device_type(x.device, CannotFuse)
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    if quantized is None and (up.dtype != dtype or down.dtype != dtype):
        raise CannotFuse(f"it is asked to compute in {dtype}: convert its weights to that dtype")
    down = quantized[1] if quantized and is_fp8_experts(module) else down  # FP4 lies in pairs
    recording, layout = _activation(module, down)
    rows = x if x.dtype == dtype else x.to(dtype)
    # Expert parallelism marks the slots of other ranks with an id past the last.
    # batched_mm clamped those, until the release that gave modules this flag.
    clamps = origin.implementation == "batched_mm" and not hasattr(module, "_is_expert_parallel")
    id_rule = "clamp" if clamps else "drop"
    transposed = module.is_transposed
    if quantized is not None:
        (up, down), transposed = quantized, False
    return (
        Operands(rows, ids, up, down, weights, None, up_bias, None, down_bias),
        Settings(recording, layout, transposed, x.dtype, origin.options, id_rule),
    )


@torch.compiler.assume_constant_result
def _warn_of_gradients() -> None:
    warn_of_gradients()


def fused_experts(
    module: Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    moefuse_lent: Adapters | None = None,
) -> Tensor:
    origin = origin_of(module)
    adapters = adapters_for(module, hidden_states.shape[0], moefuse_lent)
    try:
        given, settings = _as_call(module, origin, hidden_states, top_k_index, top_k_weights)
        if adapters is not None:  # for gradients, the operator runs its definition
            return run_experts(given, settings, adapters.lora, adapters.ids)
        if isinstance(given.down, Quantized):
            return run_experts(given, settings)
        assert isinstance(settings.activation, Recording)
        if not needs_gradients(*given, *settings.activation.scalars):
            return run_experts(given, settings)
        _warn_of_gradients()
    except CannotFuse as refusal:
        if adapters is not None:
            raise unfused_error(module, refusal.args[0])  # noqa: B904
        name = type(module).__name__
        if isinstance(module.down_proj, QuantizedStack) or is_fp8_experts(module):
            raise CannotFuse(f"the quantised {name} cannot run: {refusal.args[0]}")  # noqa: B904
        warn_unfused(name, refusal.args[0])
    return origin(module, hidden_states, top_k_index, top_k_weights)


def _check_eager_forward(module: Module, origin: Origin, *inputs: Tensor) -> None:
    """A class promises that its own forward is what the interface computes, but nothing checks."""
    own = origin(module, *inputs).float()
    promised = ALL_EXPERTS_FUNCTIONS["batched_mm"](module, *inputs).float()
    tolerance = max(8 * torch.finfo(inputs[0].dtype).eps, 5e-3)  # TF32 may be on
    if ((own - promised).norm(dim=1) > tolerance * own.norm(dim=1)).any():
        raise CannotFuse(
            "its own forward gives another result than `_apply_gate` between its projections"
        )


def _plan_quantized(
    gate_up: Quantized, down: Quantized, activation: tuple[Recording, str], dtype: torch.dtype
) -> None:
    x = torch.empty(1, gate_up.shape[2], dtype=dtype, device=down.codes.device)
    ids = x.new_zeros(1, 1, dtype=torch.long)
    plan_call(Operands[Any](x, ids, gate_up, down), Settings(*activation, False, None, {}))


def _check_fp8(module: Any, origin: Origin) -> None:
    if origin.implementation == "deepgemm_megamoe":
        raise CannotFuse("deepgemm_megamoe rearranges its weights: choose another implementation")
    if (kind := type(module.down_proj)) not in (Tensor, Parameter):
        raise CannotFuse(f"its weights are of type {kind.__name__}, and not plain tensors")
    gate_up, down = (fp8_stack(module, name) for name in stack_names(module))
    try:
        _plan_quantized(gate_up, down, _activation(module, down), torch.bfloat16)
    except ValueError as failure:
        raise CannotFuse(str(failure)) from failure


@torch.no_grad()
def check_fusable(module: Any, origin: Origin) -> None:
    """Raises `CannotFuse` for what no later move or cast of the module would cure."""
    if is_fp8_experts(module):
        return _check_fp8(module, origin)
    up, down = _stacks(module)
    experts, hidden = up.shape[0], up.shape[1 if module.is_transposed else 2]
    x = torch.empty(1, hidden, device="meta")
    for stack in (up, down):
        if stack.dtype != torch.float64:
            _check_dense(stack, x)
    recording, layout = _activation(module, down)
    ids = torch.zeros(1, 1, dtype=torch.long, device="meta")
    shapes = Operands(x, ids, x.new_empty(up.shape), x.new_empty(down.shape))
    plan_call(shapes, Settings(recording, layout, module.is_transposed, None, {}))
    if origin.implementation == "eager" and not up.is_meta:
        rows = torch.randn(2, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
        rows[1] *= 16  # to reach the clamps
        ids = torch.tensor([[0], [experts - 1]], device=up.device)
        _check_eager_forward(module, origin, rows.to(up), ids, up.new_full((2, 1), 0.5))


def check_quantized(module: Any, gate_up: Quantized, down: Quantized) -> None:
    """Raises unless these can take the place of the module's weights, which may be on meta."""
    if dispatching_class(module) is None:
        raise CannotFuse(f"{type(module).__name__} does not ask transformers' experts interface")
    dense = _stacks(module)
    for name, old, new in zip(stack_names(module), dense, (gate_up, down), strict=True):
        experts, *sizes = old.shape
        wanted = [experts, *(sizes[::-1] if module.is_transposed else sizes)]
        if list(new.shape) != wanted:
            raise ValueError(f"{name} must stand for weights {wanted}, got {list(new.shape)}")
    _plan_quantized(gate_up, down, _activation(module, dense[1]), dense[1].dtype)


def _refuse_adapters(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """PEFT would only warn that it has no place for them, and run without."""
    if any(key.startswith(prefix) and ".lora_" in key[len(prefix) - 1 :] for key in state):
        raise late_adapters_error(prefix.removesuffix("."))


def install_quantized(module: Any, gate_up: Quantized, down: Quantized) -> None:
    """Put these in the place of the module's weights. If they do not fit, nothing changes.

    They are [E, rows, depth] even if the module is transposed, with gate and up in its own order.
    Biases stay as they are.
    """
    check_quantized(module, gate_up, down)
    config = copy.deepcopy(module.config)  # its own, which a switch of the model's cannot reach
    config._experts_implementation = NAME
    module.register_load_state_dict_pre_hook(_refuse_adapters)
    stacks = dict(zip(stack_names(module), (gate_up, down), strict=True))
    own = [*module.named_parameters(recurse=False), *module.named_children()]
    for name in [name for name, _ in own if name in stacks]:  # PEFT's files depend on this order
        held = QuantizedStack(stacks[name], getattr(module, name).dtype, module.is_transposed)
        delattr(module, name)
        setattr(module, name, held.train(module.training))
    module.config = config
    module.moefuse_origin = replace(origin_of(module), owner=dispatching_class(module))


ExpertsInterface.register(NAME, fused_experts)
FP8ExpertsInterface.register(NAME, fused_experts)

"""Every use of a private torch API, so that a new release breaks one file at most."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import register_backend
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.guards import install_guard
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext, tracing
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, fake_tensor_tls
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
tree_map = pytree.tree_map
tree_leaves = pytree.tree_leaves


def size_expression(size: int | torch.SymInt) -> sympy.Expr:
    """What is known of a size. Comparing these adds no guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def size_hint(size: int | torch.SymInt) -> int:
    """Its value in the traced call, without a guard. One that depends on data counts as 0."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def operator_name(node: Node) -> str:
    """Such as `aten::mul` for every overload of it. Other nodes have none."""
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return node.target._schema.name if is_operator else ""  # type: ignore[union-attr]


def literal_tensor_in(node: Node) -> Tensor | None:
    """On the CPU, if the node is a tensor that the traced code spelled out."""
    if operator_name(node) not in ("aten::lift_fresh_copy", "aten::clone"):  # export's spelling
        return None
    stored = node.all_input_nodes[0]
    name = str(stored.target).rpartition(".")[2]
    if stored.op != "get_attr" or not name.startswith(("_tensor_constant", "lifted_tensor_")):
        return None
    tensor = attrgetter(str(stored.target))(node.graph.owning_module)
    with outside_any_trace():
        return None if tensor.is_meta else tensor.cpu()


def literal_in(node: Node) -> float | None:
    """The number, if such a tensor has one element."""
    tensor = literal_tensor_in(node)
    with outside_any_trace():
        return tensor.item() if tensor is not None and tensor.numel() == 1 else None


def keeps_eager_randomness() -> bool:
    return inductor_config.fallback_random


def with_inductor_settings(settings: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    return inductor_config.patch(dict(settings))


def fake_mode_of(value: Tensor) -> contextlib.AbstractContextManager[Any]:
    return value.fake_mode if isinstance(value, FakeTensor) else contextlib.nullcontext()


class _Decompositions(dict[Any, Callable[..., Any]]):
    def __reduce__(self) -> tuple[Any, ...]:
        # Newer Inductors pickle the table into their cache key, and its rules do not pickle.
        return decompositions, ()


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's, less those that can turn a matrix product into a multiply and a sum."""
    from torch._inductor.decomposition import select_decomp_table

    table = _Decompositions(select_decomp_table())
    for product in (aten.bmm.default, aten.mm.default, aten.addmm.default):
        del table[product]
    return table


def _decompose_remaining_products(graph: Graph) -> None:
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match

    if not inductor_config.coordinate_descent_tuning:
        return
    for product, function in ((aten.bmm.default, torch.bmm), (aten.mm.default, torch.mm)):
        for node in graph.find_nodes(op="call_function", target=product):
            if 1 in map(size_expression, node.meta["val"].shape[-2:]):
                match = CallFunctionVarArgs(product).match(node)
                assert isinstance(match, Match)
                match.replace_by_example(function, node.args)


@functools.cache
def _package_hash() -> bytes:
    # A recursive glob would not follow the links to the stage folders.
    patterns = ("*.py", "*/*.py", "*/*/*.py")
    files = sorted(str(path) for each in patterns for path in Path(__file__).parent.glob(each))
    return get_hash_for_files(tuple(files))


class _InductorPass(CustomGraphPass):
    """Our rewrite, after any passes of the user's. Inductor keys its caches on `uuid`."""

    def __init__(self, rewrite: Callable[[Graph], object], key: str, earlier: Any) -> None:
        self.rewrite, self.key = rewrite, key
        self.earlier = [each for each in tree_leaves(earlier) if each is not None]

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        self.rewrite(graph)
        _decompose_remaining_products(graph)

    def uuid(self) -> object:
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        return (_package_hash(), self.key, *keys) if all(keys) else None


def is_inductor_option(key: str) -> bool:
    return key.replace("-", "_") in torch._inductor.list_options()


def inductor_settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Expanded and checked as `torch.compile` does for Inductor itself."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


Shortcuts = Mapping[Any, Callable[..., Any]]  # for an operator, a function with its signature


def _called_directly(shortcuts: Shortcuts) -> contextlib.AbstractContextManager[Any]:
    """Make Inductor's Python code import and call these functions, and so skip the dispatcher."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as registry
    from torch._inductor.virtualized import V

    def write(function: Callable[..., Any], node: Any, writeline: Callable[[str], None]) -> None:
        module, name = function.__module__, function.__name__
        V.graph.wrapper_code.add_import_once(f"from {module} import {name}")
        arguments = ", ".join([*node.codegen_args(), *node.codegen_kwargs()])
        writeline(f"{node.get_name()} = {name}({arguments})")

    entries = {
        f"torch.ops.{operator}": registry.CustomCodegen(python=functools.partial(write, function))
        for operator, function in shortcuts.items()
    }
    return mock.patch.dict(registry.CUSTOM_EXTERN_KERNEL_CODEGEN, entries)


def compile_with_inductor(
    graph: GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    rewrite: Callable[[Graph], object] | None = None,
    cache_key: str = "",
    shortcuts: Shortcuts | None = None,
) -> Any:
    """`rewrite` gets the functional ATen graph, and `cache_key` must cover all that it reads."""
    from torch._inductor.compile_fx import compile_fx

    if rewrite is None:
        return compile_fx(graph, inputs, config_patches=dict(settings))
    hook = "joint_custom_pre_pass"
    ours = _InductorPass(rewrite, cache_key, settings.get(hook, getattr(inductor_config, hook)))
    patches = {**settings, hook: ours}
    prints_python = not settings.get("fx_wrapper", inductor_config.fx_wrapper)
    with with_inductor_settings(settings):  # `fallback_random` keeps random operators whole
        table = decompositions()
    with _called_directly(shortcuts if shortcuts and prints_python else {}):
        return compile_fx(graph, inputs, config_patches=patches, decompositions=table)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


@contextlib.contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """For a capture. A workspace from outside the graph's pool may be freed while it is in use."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


# What `fullgraph=True` raises for code that runs well eagerly.
TRACING_FAILURES = (
    torch._dynamo.exc.Unsupported,
    torch._dynamo.exc.UserError,
    torch._dynamo.exc.FailOnRecompileLimitHit,
)


def name_backend(name: str, backend: Callable[..., Any]) -> None:
    """Make `name` known to `torch.compile` in a checkout, which has no entry points."""
    if name not in torch.compiler.list_backends():
        register_backend(backend, name)


def break_graph_at(operator: Any, operand: Tensor) -> None:
    """From a shape function: make Dynamo run this call eagerly."""
    if isinstance(operand, FakeTensor):
        raise DataDependentOutputException(operator)


def outputs_need_gradients(dynamo_graph: GraphModule) -> bool:
    outputs = dynamo_graph.graph.output_node().all_input_nodes
    values = tree_leaves([node.meta.get("example_value") for node in outputs])
    return any(isinstance(value, Tensor) and value.grad_fn is not None for value in values)


def _without_gradients(dynamo_graph: GraphModule) -> GraphModule:
    graph = copy.deepcopy(dynamo_graph.graph)
    for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
        node.args = (False,)
    return GraphModule(dynamo_graph, graph)


@contextlib.contextmanager
def _meta_constants_allowed() -> Iterator[None]:
    """While tracing, `torch.tensor(0.0, device="meta")` gives a real tensor and not a fake one."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


@contextlib.contextmanager
def _not_compiled_in_place(function: Callable[..., Any]) -> Iterator[None]:
    """After `Module.compile`, a module's own backend would get its graphs."""
    owner = getattr(function, "__self__", function)
    modules = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    compiled = {each: each._compiled_call_impl for each in modules if is_compiled_in_place(each)}
    for module in compiled:
        module._compiled_call_impl = None
    try:
        yield
    finally:
        for module, call in compiled.items():
            module._compiled_call_impl = call


def observe_graphs(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    observe: Callable[[GraphModule, bool], object],
) -> None:
    """Call `function`, and show `observe` each ATen graph and whether it needs gradients."""
    traced: set[CodeType] = set()

    def backend(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        traced.update((TracingContext.get_traced_code() or [])[:1])
        training = outputs_need_gradients(graph)

        def compiler(aten_graph: GraphModule, _: object) -> Any:
            observe(aten_graph, training)
            return make_boxed_func(aten_graph)

        forward = _without_gradients(graph) if training else graph  # not every backward traces
        with torch.set_grad_enabled(torch.is_grad_enabled() and not training):
            aot_autograd(fw_compiler=compiler, decompositions=decompositions())(forward, inputs)
        return graph

    limits = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}
    try:
        with (
            torch._dynamo.config.patch(limits),
            _meta_constants_allowed(),
            _not_compiled_in_place(function),
        ):
            torch.compile(function, backend=backend, dynamic=False)(*args, **kwargs)
    finally:
        # These entries would count towards the recompile limit of a later, real compile.
        for code in traced:
            torch._C._dynamo.eval_frame.reset_code(code)


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    with tracing(None), _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def trace_to_aten(function: Callable[..., Tensor], shapes: Sequence[tuple[int, ...]]) -> Graph:
    """The functional graph of `function` on fp32 tensors of these shapes."""
    with outside_any_call():
        inputs = [torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes]
        functional = torch.func.functionalize(lambda *given: function(*map(torch.clone, given)))
        plain = make_fx(functional)(*inputs)
        return make_fx(plain, decompositions())(*inputs).graph


def example_like(recorded: Any) -> Any:
    """A real value for a traced one. A fake tensor gives an uninitialised one of its sizes."""
    if not isinstance(recorded, Tensor):
        return recorded.node.hint if isinstance(recorded, torch.SymInt) else recorded
    if not isinstance(recorded, FakeTensor):
        return recorded.detach()  # an export of a view would guard on the tensor beneath it
    sizes = [example_like(size) for size in recorded.shape]
    return torch.empty(sizes, dtype=recorded.dtype, device=recorded.device)


def occupy_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def current_stream(device_index: int) -> int:
    """The raw handle, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """`torch.empty`, on a GPU without the dispatcher. That GPU must be current at each call."""
    if device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    strides = torch._prims_common.make_contiguous_strides_for(shape)
    empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return functools.partial(empty, shape, strides, dtype)


def would_reach_its_kernel(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would pass a call on as it is, with nothing to trace or record it."""
    watched = (
        torch.overrides.has_torch_function(tensors)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )
    plain = (Tensor, torch.nn.Parameter)
    return not watched and all(type(t) in plain and t.is_cuda and not t.is_neg() for t in tensors)


def matmul_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, at a tenth of the cost."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul")


MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `Module.compile` sets


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def has_global_hooks() -> bool:
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_pre_hooks or hooks._global_forward_hooks)


def runs_only_forward(module: torch.nn.Module) -> bool:
    is_plain_call = type(module).__call__ is torch.nn.Module.__call__
    return is_plain_call and not (any(forward_hook_tables(module)) or has_global_hooks())


def storage_identity(tensor: Tensor) -> int:
    """Unlike an address, it tells apart storages that are empty or on the meta device."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place."""
    return tensor._version


@contextlib.contextmanager
def _autocast_off() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def outside_any_call() -> Iterator[None]:
    """Also clear of a default device, autocast and Dynamo, whose guards turn function modes off."""
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    callback = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with outside_any_trace(), torch._C._EnableTorchFunction(), _autocast_off():
            yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(callback)
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def _call_as_guard(context: Any) -> None:
    owner = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    method, argument = (context.get_local(n).as_python_constant() for n in ("method", "argument"))

    def call(value: Any) -> bool:
        getattr(value, method)(argument)
        return True

    def install(builder: Any, guard: Any) -> None:
        # An object's own guards run ahead of those on its attributes.
        builder.get_guard_manager(guard).add_lambda_guard(call, [f"{guard.name}.{method}()"], None)

    call(owner.value)
    install_guard(owner.source.make_guard(install))


def call_before_each_run(owner: Any, method: str, argument: Any) -> None:
    """Call a method that Dynamo is not to trace. Compiled code calls it as it checks its guards."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_call_as_guard)
    else:
        _call_untraced(getattr(owner, method), argument)


@torch.compiler.disable
def _call_untraced(function: Callable[[Any], None], argument: Any) -> None:
    function(argument)


def with_dynamic_sizes(tensor: Tensor) -> Tensor:
    """A graph that reads it holds for other sizes too, unless its other inputs fix them."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
    return tensor


def traced_only_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Called from code that is not traced, as a compiled model's own hooks are, it runs eagerly."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """What `torch.compile` wrapped, if it did."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None

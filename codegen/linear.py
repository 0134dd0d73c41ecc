"""The kernels of a linear layer with low-rank branches."""

import math
from dataclasses import dataclass

import torch

from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import EXAMPLE_TOKENS, Entry
from moefuse.codegen.printer import call, indent, quoted, tuple_of
from moefuse.ir.layout import Layouts
from moefuse.ir.linear import Base, Cut, LinearSpec, LinearTactic
from moefuse.ir.sizes import power_of_two

MIN_LANES = 16  # the least size of a dimension of a Triton dot

Buffers = dict[str, tuple[torch.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class LinearLayer:
    spec: LinearSpec
    layouts: Layouts
    tactic: LinearTactic
    contracts: bool = True

    def kernels(self) -> list[Kernel]:
        has_first = self.spec.branches or self.tactic.base is Base.SPLIT
        return [*([self._shrink()] if has_first else []), self._expand(bool(has_first))]

    @property
    def partial(self) -> str | None:
        """The tensor in which the expand finds the base's product."""
        if self.tactic.base is Base.FUSED:
            return None
        is_in_place = self.tactic.base is Base.LIBRARY and self.spec.dtype == self.spec.out_dtype
        return "out" if is_in_place else "partial"

    def buffers(self, tokens: int) -> Buffers:
        spec, splits = self.spec, self.tactic.shrink.splits
        buffers: Buffers = {
            f"{name}_shrunk": (torch.float32, (splits, tokens, branch.rank))
            for name, branch in spec.named_branches.items()
        }
        if self.tactic.base is Base.SPLIT:
            buffers["partial"] = (torch.float32, (splits, tokens, spec.outputs))
        elif self.partial == "partial":
            buffers["partial"] = (spec.dtype, (tokens, spec.outputs))
        return buffers

    def _tensor(self, entry: Entry, name: str) -> str | None:
        """Declare it, if the call has it."""
        if name in self.layouts:
            return entry.pointer(name, self.layouts[name].dtype, self.layouts[name].aligned)
        made = {"out": self.spec.out_dtype} | {n: each[0] for n, each in self.buffers(0).items()}
        return entry.pointer(name, made[name]) if name in made else None

    def _matrix(self, entry: Entry, name: str, block: list[int] | None) -> str:
        """With a `block`, it is addressed by TMA."""
        spec = self.spec
        dtype, rows, width = {
            "x": (spec.dtype, "tokens", spec.inputs),
            "weight": (spec.weight_dtype, str(spec.outputs), spec.inputs),
            "out": (spec.out_dtype, "tokens", spec.outputs),
        }[name]
        strides = self.layouts[name].strides if name == "weight" else (width, 1)
        if block is None:
            return call("Matrix", data=self._tensor(entry, name), strides=strides, tma=False)
        order = slice(None, None, 1 if strides[1] == 1 else -1)
        sizes = ", ".join([rows, str(width)][order])
        argument = f"TensorDescriptor({name}, [{sizes}], {list(strides[order])}, {block[order]})"
        data = entry.descriptor(name, dtype, block[order], argument)
        return call("Matrix", data=data, strides=strides, tma=True)

    def _layer(self, entry: Entry, cut: Cut, reads: list[str]) -> str:
        blocks = {"x": [cut.rows, cut.depth], "weight": [cut.columns, cut.depth]}
        matrices = {
            name: self._matrix(entry, name, block if cut.tma else None) if name in reads else None
            for name, block in blocks.items()
        }
        return call(
            "Linear",
            **matrices,
            ids=self._tensor(entry, "ids"),
            tokens=entry.integer("tokens", "tokens"),
            inputs=self.spec.inputs,
            outputs=self.spec.outputs,
            adapters=self.spec.adapters or 1,
            branches=len(self.spec.branches),
        )

    def _share(self, cut: Cut, columns: int | None = None) -> str:
        is_fp32 = self.spec.weight_dtype is torch.float32
        return call(
            "Share",
            rows=cut.rows,
            columns=columns or cut.columns,
            depth=cut.depth,
            splits=cut.splits,
            thin=cut.thin,
            precision=quoted("split" if not is_fp32 else "tf32" if self.tactic.tf32 else "ieee"),
        )

    def _lanes(self, name: str, most: int) -> tuple[int, int]:
        """Of one adapter, and the adapters in a group."""
        lanes = min(power_of_two(self.spec.named_branches[name].rank), most)
        if not self.spec.adapters:
            return max(lanes, MIN_LANES), 1
        return lanes, max(MIN_LANES, min(power_of_two(self.spec.adapters) * lanes, most)) // lanes

    def _factor(self, entry: Entry, name: str, side: str, lanes: int, group: int) -> str:
        adapter, *own = (0, *self.layouts[f"{name}_{side}"].strides)[-3:]
        return call(
            "Factor",
            data=self._tensor(entry, f"{name}_{side}"),
            strides=(adapter, *(own if side == "a" else reversed(own))),
            shrunk=self._tensor(entry, f"{name}_shrunk"),
            splits=self.tactic.shrink.splits,
            rank=self.spec.named_branches[name].rank,
            ranks=self._tensor(entry, f"{name}_ranks"),
            lanes=lanes,
            group=group,
        )

    def _is_dense(self, name: str) -> bool:
        sizes = zip(self.spec.operand_shapes(0)[name], self.layouts[name].strides, strict=True)
        last = sum((size - 1) * stride for size, stride in sizes)
        return last + 1 == math.prod(self.spec.operand_shapes(0)[name])

    def _shrink(self) -> Kernel:
        """Each branch has a range of the programs, and a split base has the last."""
        spec, cut, is_split = self.spec, self.tactic.shrink, self.tactic.base is Base.SPLIT
        entry = Entry("lora_shrink", "Each token times its adapter's first factors.")
        layer = self._layer(entry, cut, ["x", "weight"] if is_split else ["x"])
        lines = [f"program, tiles = tl.program_id(0), tl.cdiv(tokens, {cut.rows})"]
        jobs: list[tuple[int, str, dict[str, object]]] = []
        for name, branch in spec.named_branches.items():
            lanes, group = self._lanes(name, lanes_within(cut.columns, spec, branch.a_dtype))
            blocks = math.ceil((spec.adapters or 1) / group) * math.ceil(branch.rank / lanes)
            a, b = self._factor(entry, name, "a", lanes, group), f"{name}_b"
            fetched = self._tensor(entry, b) if self._is_dense(b) else None
            jobs.append(
                (blocks, "shrink", dict(a=a, b=fetched, share=self._share(cut, lanes * group)))
            )
        if is_split:
            given = dict(partial=self._tensor(entry, "partial"), share=self._share(cut))
            jobs.append((math.ceil(spec.outputs / cut.columns), "multiply_part", {**given}))
        done, dependent = 0, self.tactic.dependent_launch
        for blocks, body, arguments in jobs:
            own = f"program - {done} * tiles" if done else "program"
            text = call(body, layer=layer, **arguments, program=own, dependent_launch=dependent)
            test = f"{'elif' if done else 'if'} program < {(done := done + blocks * cut.splits)}"
            lines += [f"{test} * tiles:", indent(text)]
        result = "partial" if is_split else "lora0_shrunk"
        return self._finish(entry, "\n".join(lines), cut, done, result, dependent)

    def _expand(self, follows_shrink: bool) -> Kernel:
        spec, cut = self.spec, self.tactic.expand
        entry = Entry("lora_expand", "The base, plus the shrunk tokens times the second factors.")
        layer = self._layer(entry, cut, [] if self.partial else ["x", "weight"])
        branches = [
            call(
                "Expansion",
                b=self._factor(
                    entry, name, "b", *self._lanes(name, lanes_within(cut.lanes, spec, b.b_dtype))
                ),
                scale=b.scale,
                scales=self._tensor(entry, f"{name}_scale"),
                stages=3 if cut.lanes > 32 else 6,
            )
            for name, b in spec.named_branches.items()
        ]
        stores_by_tma = cut.tma and spec.out_dtype.itemsize == 2 and spec.outputs % 8 == 0
        output = call(
            "Output",
            out=self._matrix(entry, "out", [cut.rows, cut.columns] if stores_by_tma else None),
            partial=self.partial and self._tensor(entry, self.partial),
            splits=self.tactic.shrink.splits if self.tactic.base is Base.SPLIT else 1,
            gain=self._tensor(entry, "gain"),
            bias=self._tensor(entry, "bias"),
        )
        dependent = self.tactic.dependent_launch and follows_shrink
        body = call(
            "finish_linear",
            layer=layer,
            branches=tuple_of(branches),
            output=output,
            share=self._share(cut),
            dependent_launch=dependent,
        )
        blocks = math.ceil(spec.outputs / cut.columns)
        return self._finish(entry, body, cut, blocks, "out", dependent)

    def _examples(self) -> dict[str, str]:
        spec, examples = self.spec, {}
        for name, shape in spec.operand_shapes(EXAMPLE_TOKENS).items():
            dtype, strides, _ = self.layouts[name]
            if strides:
                examples[name] = f"random_tensor({shape}, {strides}, {dtype})"
            elif dtype.is_floating_point:
                examples[name] = f"torch.rand({shape}, dtype={dtype})"
            else:
                examples[name] = f"torch.full({shape}, {int(name != 'ids')}, dtype={dtype})"
        made = {"out": (spec.out_dtype, (EXAMPLE_TOKENS, spec.outputs))}
        for name, (dtype, shape) in (made | self.buffers(EXAMPLE_TOKENS)).items():
            examples[name] = f"torch.rand({shape}, dtype={dtype})"
        return examples

    def _finish(
        self, entry: Entry, body: str, cut: Cut, per_tile: int, result: str, dependent: bool
    ) -> Kernel:
        return entry.finish(
            body,
            grid=f"((tokens - 1) // {cut.rows} + 1) * {per_tile}",
            warps=cut.warps,
            stages=cut.stages,
            dependent_launch=dependent,
            examples=self._examples(),
            result=result,
            contracts=self.contracts,
        )


def lanes_within(size: int, spec: LinearSpec, dtype: torch.dtype) -> int:
    """A factor of another dtype takes more shared memory for each lane than the weight would."""
    return size if dtype == spec.weight_dtype else max(MIN_LANES, size // 2)

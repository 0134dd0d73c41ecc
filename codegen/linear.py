"""The kernels of a linear layer with low-rank branches."""

import math
from dataclasses import dataclass

import torch

from moefuse.codegen.launch import Kernel
from moefuse.codegen.module import EXAMPLE_TOKENS, Entry
from moefuse.codegen.printer import call, indent, quoted, tuple_of
from moefuse.ir.layout import Layouts
from moefuse.ir.linear import Base, Cut, LinearBranch, LinearSpec, LinearTactic
from moefuse.ir.sizes import power_of_two
from moefuse.ir.tactic import sort_bins

MIN_LANES = 16  # the least size of a dimension of a Triton dot
MAX_LANES = 64  # of one adapter, in one product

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
            f"{name}_shrunk": (
                self._shrunk_dtype(branch),
                (splits, tokens, shrunk_width(branch.rank)),
            )
            for name, branch in spec.named_branches.items()
        }
        if self.tactic.base is Base.SPLIT:
            buffers["partial"] = (torch.float32, (splits, tokens, spec.outputs))
        elif self.partial == "partial":
            buffers["partial"] = (spec.dtype, (tokens, spec.outputs))
        return buffers

    def _shrunk_dtype(self, branch: LinearBranch) -> torch.dtype:
        """Parts of a sum are not rounded, and fp16 would lack the range for the scale."""
        is_whole = self.tactic.shrink.splits == 1 and self.spec.weight_dtype.itemsize == 2
        return torch.bfloat16 if is_whole and branch.b_dtype is torch.bfloat16 else torch.float32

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

    def _factor(self, entry: Entry, name: str, side: str) -> str:
        adapter, *own = (0, *self.layouts[f"{name}_{side}"].strides)[-3:]
        rank = self.spec.named_branches[name].rank
        return call(
            "LinearFactor",
            data=self._tensor(entry, f"{name}_{side}"),
            strides=(adapter, *(own if side == "a" else reversed(own))),
            rank=rank,
            ranks=self._tensor(entry, f"{name}_ranks"),
            shrunk=self._tensor(entry, f"{name}_shrunk"),
            splits=self.tactic.shrink.splits,
            width=shrunk_width(rank),
        )

    def _is_dense(self, name: str) -> bool:
        sizes = zip(self.spec.operand_shapes(0)[name], self.layouts[name].strides, strict=True)
        last = sum((size - 1) * stride for size, stride in sizes)
        return last + 1 == math.prod(self.spec.operand_shapes(0)[name])

    def _windows(self, entry: Entry) -> tuple[str | None, str]:
        """And the host's expression for the tiles of all the windows."""
        adapters, cut = self.spec.adapters, self.tactic.shrink
        if not adapters:
            return None, _blocks(cut.rows)
        size = max(cut.window, 32 * cut.warps)  # Triton's histogram takes a number for each thread
        tokens = f"min(tokens, {size})"
        most = f"({tokens} + min({tokens}, {adapters}) * {cut.rows - 1}) // {cut.rows}"
        tiles = entry.integer("window_tiles", most)
        windows = call("Windows", size=size, tiles=tiles, bins=sort_bins(adapters + 1))
        return windows, f"{_blocks(size)} * ({most})"

    def _shrink(self) -> Kernel:
        """Each branch has a range of the programs, and a split base has the last."""
        spec, cut, is_split = self.spec, self.tactic.shrink, self.tactic.base is Base.SPLIT
        entry = Entry("lora_shrink", "Each token times its adapter's first factors.")
        layer = self._layer(entry, cut, ["x", "weight"] if is_split else ["x"])
        windows, all_tiles = self._windows(entry)
        tiles, dependent = entry.integer("tiles", all_tiles), self.tactic.dependent_launch
        lines, done = ["program = tl.program_id(0)"], 0

        def run(body: str, **arguments: object) -> str:
            own = f"program - {done} * {tiles}" if done else "program"
            return call(body, layer=layer, **arguments, program=own, dependent_launch=dependent)

        for name, branch in spec.named_branches.items():
            lanes = shrink_lanes(spec, branch, cut)
            shrinking = call(
                "Contraction",
                a=self._factor(entry, name, "a"),
                scale=branch.scale,
                scales=self._tensor(entry, f"{name}_scale"),
                b=self._tensor(entry, f"{name}_b") if self._is_dense(f"{name}_b") else None,
            )
            share = self._share(cut, lanes)
            text = run("shrink_tokens", branch=shrinking, windows=windows, share=share)
            keyword = "elif" if done else "if"
            done += shrunk_width(branch.rank) // lanes * cut.splits
            lines += [f"{keyword} program < {done} * {tiles}:", indent(text)]
        grid = f"{done} * {all_tiles}"
        if is_split:
            text = run(
                "multiply_part", partial=self._tensor(entry, "partial"), share=self._share(cut)
            )
            lines += ["else:", indent(text)] if done else [text]
            grid += f" + {self._grid(cut)}"
        result = "partial" if is_split else "lora0_shrunk"
        return self._finish(entry, "\n".join(lines), cut, grid, result, dependent)

    def _grid(self, cut: Cut) -> str:
        return f"{_blocks(cut.rows)} * {math.ceil(self.spec.outputs / cut.columns) * cut.splits}"

    def _expansion(self, entry: Entry, name: str) -> str:
        spec, cut, branch = self.spec, self.tactic.expand, self.spec.named_branches[name]
        is_plain = self._shrunk_dtype(branch) == branch.b_dtype == spec.weight_dtype
        step = max(MIN_LANES, cut.lanes if is_plain else cut.lanes // 2)
        lanes = min(
            max(power_of_two(branch.rank), 8 if spec.adapters else MIN_LANES), step, MAX_LANES
        )
        step = max(MIN_LANES, min(step, power_of_two(spec.adapters or 1) * lanes))
        stages = min(cut.stages, 4 if is_plain else 2) if self.tactic.shrink.splits == 1 else 1
        b = self._factor(entry, name, "b")
        return call("Expansion", b=b, lanes=lanes, group=step // lanes, stages=stages)

    def _expand(self, follows_shrink: bool) -> Kernel:
        spec, cut = self.spec, self.tactic.expand
        entry = Entry("lora_expand", "The base, plus the shrunk tokens times the second factors.")
        layer = self._layer(entry, cut, [] if self.partial else ["x", "weight"])
        branches = [self._expansion(entry, name) for name in spec.named_branches]
        stores_by_tma = cut.tma and spec.out_dtype.itemsize == 2 and spec.outputs % 8 == 0
        output = call(
            "LinearOutput",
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
        return self._finish(entry, body, cut, self._grid(cut), "out", dependent)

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
        self, entry: Entry, body: str, cut: Cut, grid: str, result: str, dependent: bool
    ) -> Kernel:
        return entry.finish(
            body,
            grid=grid,
            warps=cut.warps,
            stages=cut.stages,
            dependent_launch=dependent,
            examples=self._examples(),
            result=result,
            contracts=self.contracts,
        )


def _blocks(size: int) -> str:
    return f"((tokens - 1) // {size} + 1)"


def shrunk_width(rank: int) -> int:
    """Any number of lanes up to `MAX_LANES` that suits the rank divides it."""
    return min(max(MIN_LANES, power_of_two(rank)), MAX_LANES * math.ceil(rank / MAX_LANES))


def shrink_lanes(spec: LinearSpec, branch: LinearBranch, cut: Cut) -> int:
    """A factor of another dtype takes more shared memory for each lane than the weight would."""
    room = cut.columns if branch.a_dtype == spec.weight_dtype else cut.columns // 2
    return min(shrunk_width(branch.rank), MAX_LANES, max(MIN_LANES, room))

"""Putting a step in the place of a match."""

import functools
import operator
from collections import defaultdict

import torch
from torch.fx import Node

from moefuse.ir.decoding import Sampling, Step, Verification
from moefuse.ir.decoding.distribution import Distribution
from moefuse.ir.device import check_device_type
from moefuse.ir.options import Options
from moefuse.ir.spec import COMPUTE_DTYPES
from moefuse.passes.builder import aten, erase_impure, erase_unused, size_arguments
from moefuse.passes.decoding.idioms import fixed
from moefuse.passes.decoding.matcher import Match
from moefuse.passes.decoding.operands import Operands, draw_of
from moefuse.passes.nodes import Refusal, consumers_of, reach, shape_of, value_of
from moefuse.runtime.step_operator import STEP


def _sampling(match: Match, options: Options) -> Sampling:
    def dtype(name: str) -> torch.dtype | None:
        wanted = [value_of(node).dtype for node, each in match.results.items() if each == name]
        return functools.reduce(torch.promote_types, wanted) if wanted else None

    return Sampling(
        distribution=match.rows[0].distribution,
        draw=draw_of(match.drawing),
        id_dtype=dtype("ids"),
        filtered_dtype=dtype("filtered"),
        probability_dtype=dtype("probabilities"),
        options=options,
    )


def _step_for(match: Match, options: Options) -> Step:
    if not (test := match.test):
        return _sampling(match, options)
    return Verification(
        target=Distribution(greedy=True) if test.best else test.target.rows.distribution,
        draft=test.draft.rows.distribution if test.draft else None,
        outputs=tuple(match.results.values()),
        draw=draw_of(match.drawing),
        inclusive=test.inclusive,
        options=options,
    )


def _checked_sizes(match: Match, step: Step) -> dict[str, int]:
    """All but the batch. They become guards."""
    root, source = match.root, value_of(match.rows[0].source)
    check_device_type(source.device, Refusal)
    for node in match.sources:
        if value_of(node).dtype not in COMPUTE_DTYPES:
            raise Refusal(f"the rows are {value_of(node).dtype}: keep to 16 or 32-bit floats", root)
    size = {"V": fixed(source.shape[-1], root)}
    if test := match.test:
        lengths = [fixed(lookup.length, root) for lookup in (test.target, test.draft) if lookup]
        size["N"] = fixed(test.target.count, root)
        size["R"] = min(lengths[0], size["N"] + 1)
    try:
        step.check(size)
    except ValueError as past_a_limit:
        raise Refusal(str(past_a_limit), root) from None
    return size


def _call(build: Operands, match: Match, step: Step, size: dict[str, int]) -> Node:
    vocabulary = size["V"]
    if isinstance(step, Verification) and (test := match.test):
        for name, lookup, most in zip(
            step.distributions, (test.target, test.draft), "RN", strict=False
        ):
            assert lookup
            build.add_lookup(name, lookup, size[most], vocabulary)
        build.add_test(test, vocabulary)
    else:
        rows = match.rows[0]
        build.add_rows(rows.distribution.holds, rows, build.shaped(rows.source, vocabulary))
    if match.drawing:
        build.add_draw(match.drawing, next(iter(build.given.values())), vocabulary)
    tensors, numbers = (
        [build.given[name] for name in each] for each in (step.inputs, step.numbers)
    )
    return build.call(STEP, tensors, numbers, step.to_json())


def replace(match: Match, options: Options) -> Node:
    """Gives the operator's node."""
    step = _step_for(match, options)
    size = _checked_sizes(match, step)
    shapes = {node: size_arguments(node) for node in match.results}
    build = Operands(match.root)
    call = _call(build, match, step, size)
    names = list(step.results(defaultdict(lambda: 1)))
    for node, name in match.results.items():
        made = build.call(operator.getitem, call, names.index(name))
        if match.test and name == "verdicts" and not match.test.accepts:
            made = build.call(aten.bitwise_not.default, made)
        if shape_of(made) != shape_of(node):
            made = build.call(aten.reshape.default, made, shapes[node])
        made = build.cast(made, value_of(node).dtype)
        for user in consumers_of(node):
            user.replace_input_with(node, made)
    # An earlier result may have users ahead of the step.
    early = reach([call], lambda node: node.users, lambda node: node > match.root)
    for node in sorted(node for node in early if node < call):
        match.root.prepend(node)
    erase_unused(*match.results)
    if match.drawing and not match.drawing.noise:  # a random operator never counts as unused
        erase_impure(match.drawing.node)
    return call

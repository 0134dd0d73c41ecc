"""The tactic table: a folder with one JSON file for each entry, so writers never meet."""

import hashlib
import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from moefuse.ir import files
from moefuse.ir.layout import is_read_in_place
from moefuse.ir.linear import LinearSpec, LinearTactic
from moefuse.ir.serial import dtype_name, read_fields, to_data
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Schedule
from moefuse.ir.tactic import Tactic
from moefuse.runtime.candidates import AnyCase, AnyTactic, families
from moefuse.runtime.case import Case
from moefuse.runtime.linear_tactics import LinearCase

TABLE_FORMAT = 2  # it added the tactics of LoRA, so format 1 reads as it is


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expanduser(os.environ.get("MOEFUSE_TACTICS") or f"{caches}/moefuse/tactics")
    )


def _gemms(spec: MoeSpec) -> dict[str, Any]:
    """No formula is part of the key, so one entry serves each spelling, router and epilogue."""
    formats = [to_data(spec.up_format), to_data(spec.down_format), spec.x_is_rounded]
    return {
        "experts": spec.experts,
        "top_k": spec.top_k,
        "widths": [spec.hidden, spec.width, spec.out_features],
        "dtype": dtype_name(spec.dtype),
        "pairing": spec.pairing,
        "shared": spec.shared and _gemms(spec.shared),
        **({"lora": [spec.adapters, *map(str, spec.branches)]} if spec.branches else {}),
        **({"formats": formats} if spec.is_quantized else {}),
    }


def _linear(spec: LinearSpec) -> dict[str, Any]:
    """No scale is part of the key."""
    return {
        "widths": [spec.inputs, spec.outputs],
        "dtypes": list(map(dtype_name, (spec.dtype, spec.weight_dtype, spec.out_dtype))),
        "adapters": spec.adapters,
        "lora": [str(replace(branch, scale=None)) for branch in spec.branches],
    }


def _layer(case: AnyCase) -> dict[str, Any]:
    if isinstance(case, LinearCase):
        return {"spec": _linear(case.plan.spec)}
    regime = case.regime
    return {
        "spec": _gemms(case.plan.spec),
        "regime": [regime.schedule, regime.finalize, regime.sharing],
        # The slot schedule may run its router in the same kernel.
        "routed": regime.schedule is Schedule.SLOT and case.plan.wiring is not None,
    }


def key_of(case: AnyCase) -> dict[str, Any]:
    gpu, options = case.gpu, case.plan.options
    return {
        "device": [gpu.name, gpu.arch, gpu.processors, gpu.shared_bytes],
        **_layer(case),
        "layouts": {
            name: [list(layout.strides), layout.aligned]
            for name, layout in case.layouts.items()
            if is_read_in_place(name) and not name.startswith("router_")
        },
        "bucket": power_of_two(case.tokens),
        "tf32": case.tf32,
        "target": options.target,
        "batch_invariant": options.batch_invariant,
    }


def path_of(case: AnyCase) -> Path:
    digest = hashlib.sha256(json.dumps(key_of(case), sort_keys=True).encode()).hexdigest()
    return folder() / f"{digest[:32]}.json"


def store(case: AnyCase, tactic: AnyTactic | None, timings: dict[str, float]) -> None:
    """None says that the default won, whatever that is in the release that reads the entry."""
    entry = {"key": key_of(case), "tactic": to_data(tactic), "timings": timings}
    files.write(path_of(case), json.dumps({"format": TABLE_FORMAT, **entry}), TABLE_FORMAT)


def _read(case: AnyCase, path: Path) -> Any:
    entry = files.parse(path.read_bytes(), str(path), TABLE_FORMAT)
    if entry.get("key") != key_of(case) or "tactic" not in entry:
        raise ValueError(f"{path} holds no entry for this layer")
    if entry["tactic"] is None:
        return None
    kind: Any = LinearTactic if isinstance(case, LinearCase) else Tactic
    tactic = read_fields(kind, entry["tactic"], str(path))
    if not any(family.holds(tactic) for family in families(case)):
        raise ValueError(f"{path} holds a tactic that is not among this layer's candidates")
    return tactic


@overload
def tactic_for(case: Case) -> Tactic: ...
@overload
def tactic_for(case: LinearCase) -> LinearTactic: ...
def tactic_for(case: AnyCase) -> AnyTactic:
    """The tuned one if the table has one that is legal, else the default."""
    try:
        if tactic := _read(case, path_of(case)):
            return tactic if isinstance(case, LinearCase) else case.complete(tactic)
    except FileNotFoundError:
        pass
    except (files.NewerFormat, OSError) as failure:
        warnings.warn(f"using the default tactic: {failure}", stacklevel=1)
    except ValueError as damage:
        warnings.warn(f"using the default tactic until the next tune: {damage}", stacklevel=1)
    return case.default

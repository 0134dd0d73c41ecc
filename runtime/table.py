"""The tactic table: a folder with one JSON file for each entry, so writers never meet."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from moefuse.ir import files
from moefuse.ir.layout import is_read_in_place
from moefuse.ir.serial import dtype_name, read_fields, to_data
from moefuse.ir.sizes import power_of_two
from moefuse.ir.spec import MoeSpec
from moefuse.ir.strategy import Schedule
from moefuse.ir.tactic import Tactic
from moefuse.runtime.candidates import families
from moefuse.runtime.case import Case

TABLE_FORMAT = 1


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(
        os.path.expanduser(os.environ.get("MOEFUSE_TACTICS") or f"{caches}/moefuse/tactics")
    )


def _gemms(spec: MoeSpec) -> dict[str, Any]:
    """No formula is part of the key, so one entry serves each spelling, router and epilogue."""
    return {
        "experts": spec.experts,
        "top_k": spec.top_k,
        "widths": [spec.hidden, spec.width, spec.out_features],
        "dtype": dtype_name(spec.dtype),
        "pairing": spec.pairing,
        "shared": spec.shared and _gemms(spec.shared),
    } | ({"lora": [spec.adapters, *map(str, spec.branches)]} if spec.branches else {})


def key_of(case: Case) -> dict[str, Any]:
    gpu, regime, options = case.gpu, case.regime, case.plan.options
    return {
        "device": [gpu.name, gpu.arch, gpu.processors, gpu.shared_bytes],
        "spec": _gemms(case.plan.spec),
        "layouts": {
            name: [list(layout.strides), layout.aligned]
            for name, layout in case.layouts.items()
            if is_read_in_place(name) and not name.startswith("router_")
        },
        "regime": [regime.schedule, regime.finalize, regime.sharing],
        # The slot schedule may run its router in the same kernel.
        "routed": regime.schedule is Schedule.SLOT and case.plan.wiring is not None,
        "bucket": power_of_two(case.tokens),
        "tf32": case.tf32,
        "target": options.target,
        "batch_invariant": options.batch_invariant,
    }


def path_of(case: Case) -> Path:
    digest = hashlib.sha256(json.dumps(key_of(case), sort_keys=True).encode()).hexdigest()
    return folder() / f"{digest[:32]}.json"


def store(case: Case, tactic: Tactic | None, timings: dict[str, float]) -> None:
    """None says that the default won, whatever that is in the release that reads the entry."""
    entry = {"key": key_of(case), "tactic": to_data(tactic), "timings": timings}
    files.write(path_of(case), json.dumps({"format": TABLE_FORMAT, **entry}), TABLE_FORMAT)


def _read(case: Case, path: Path) -> Tactic | None:
    entry = files.parse(path.read_bytes(), str(path), TABLE_FORMAT)
    if entry.get("key") != key_of(case) or "tactic" not in entry:
        raise ValueError(f"{path} holds no entry for this layer")
    if entry["tactic"] is None:
        return None
    tactic = read_fields(Tactic, entry["tactic"], str(path))
    if not any(family.holds(tactic) for family in families(case)):
        raise ValueError(f"{path} holds a tactic that is not among this layer's candidates")
    return tactic


def tactic_for(case: Case) -> Tactic:
    """The tuned one if the table has one that is legal, else the default."""
    try:
        if tactic := _read(case, path_of(case)):
            return case.complete(tactic)
    except FileNotFoundError:
        pass
    except (files.NewerFormat, OSError) as failure:
        warnings.warn(f"using the default tactic: {failure}", stacklevel=1)
    except ValueError as damage:
        warnings.warn(f"using the default tactic until the next tune: {damage}", stacklevel=1)
    return case.default

"""What a saved step holds."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from xframe_ckpt.api.paths import mark_special
from xframe_ckpt.api.steps.gathering import gathered
from xframe_ckpt.base import CheckpointError, ProcessGroup, a_type
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import storing, values
from xframe_ckpt.models.optimizers import own_state
from xframe_ckpt.models.parts import arrays, randomness
from xframe_ckpt.models.parts.kinds import OptimizerPart, Part, StatefulPart, collect, random_adapters_of

# In the metadata of the step's file:
RANDOM_SECTION, METRIC_SECTION, MODE_SECTION = "xframe_random", "xframe_metric", "xframe_metric_mode"


def collect_step(parts: Mapping[str, Part], metric: float | None, mode: str | None, group: ProcessGroup) -> Checkpoint:
    """The parts of all ranks as one checkpoint, with the metric and each rank's random generators."""

    def own() -> tuple[Checkpoint, dict[str, Any]]:
        checkpoint = storing.with_tie_labels(mark_special(collect(parts)))
        checkpoint.check()
        sections = {} if metric is None else {METRIC_SECTION: values.to_json(_number(metric)), MODE_SECTION: mode}
        return storing.storable(checkpoint, share=False, keep_numpy=True), sections

    checkpoint, sections = group.run_on_all(own)
    objects = [f"{name}/" for name, part in parts.items() if isinstance(part, StatefulPart)]
    objects += [f"{name}/{own_state.KEY}/" for name, part in parts.items() if isinstance(part, OptimizerPart)]
    owners = dict(ChainMap(*group.gather(partial(arrays.owners, checkpoint, objects))))
    if group.size > 1:
        checkpoint, sections = gathered(checkpoint, parts, group), group.run_on_rank0(lambda: sections)
    generators = group.gather(lambda: values.to_json(values.storable(randomness.state(random_adapters_of(parts)), [])))
    sections |= {arrays.SECTION: owners} if owners else {}
    return replace(checkpoint, sections={**checkpoint.sections, **sections, RANDOM_SECTION: generators})


def _number(metric: Any) -> float:
    try:
        return float(metric)
    except (TypeError, ValueError, RuntimeError):
        raise CheckpointError(f"metric must be one number, not {a_type(metric)}.") from None

"""Finds which ranks a module, a weight or a collective involves, and how long they wait for each other."""

import gc
import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import private

Ranks = frozenset[int]  # by their numbers in the whole job


def rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else None


def world_size() -> int:
    return 1 if rank() is None else dist.get_world_size()


def ranks_in(group: Any) -> Ranks:
    """Returns the ranks of a process group, or of the whole job if `group` is None."""
    return frozenset(range(world_size()) if group is None else dist.get_process_group_ranks(group))


def data_parallel_of(module: nn.Module) -> Any:
    """Returns the module if it is a `DistributedDataParallel`, or the one from `replicate()`, or None."""
    return module if isinstance(module, nn.parallel.DistributedDataParallel) else private.ddp_of_replicated(module)


def is_parallel(module: nn.Module) -> bool:
    """Returns whether the module's calls need other ranks, judged by its class and its own weights."""
    if data_parallel_of(module) is not None or isinstance(module, (*private.sharded_types(), *private.engine_types())):
        return True
    return any(mesh_of(weight) is not None for weight in private.parameters_of(module).values())


def mesh_of(tensor: Tensor | None) -> Any:
    """Returns the device mesh of a DTensor, or None."""
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensor.device_mesh if tensors is not None and isinstance(tensor, tensors.DTensor) else None


def ranks_that_shard(module: nn.Module) -> set[Ranks]:
    """Returns the groups over which this module's own weights or gradients are split."""
    if isinstance(module, private.engine_types()):
        return {ranks_in(getattr(module, "data_parallel_group", None))}
    meshes = {mesh_of(weight) for weight in private.parameters_of(module).values()} - {None}
    groups: list[Any] = []
    if isinstance(module, private.sharded_types()):  # whose weights are plain tensors while it runs
        meshes.update(private.meshes_of_fsdp(module))
        groups = private.groups_of_old_fsdp(module)
    return {frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes} | set(map(ranks_in, groups))


def ranks_of_collective(args: Iterable[Any]) -> Ranks:
    """Returns the ranks in a call of a c10d op. The set is empty if the op only waits for an earlier call."""
    groups = (private.group_named_by(arg) for arg in reversed(list(args)))
    return next((ranks_in(group) for group in groups if group is not None), frozenset())


def span_of(groups: Iterable[Ranks], own: int) -> Ranks:
    """Returns the smallest set of ranks that contains these groups of rank `own`, and the same groups of each member.

    Groups that have only `own` in common are dimensions of one grid, as those of data and tensor parallelism are.
    """
    span = frozenset([own])
    for group in sorted(groups, key=lambda each: (-len(each), sorted(each))):
        if not group <= span:
            span = frozenset(a + b - own for a in span for b in group)
    return span


def shortest_timeout() -> float:
    """Returns the shortest collective timeout of this job's process groups, in seconds."""
    return min(private.timeouts_of_groups(), default=math.inf) if world_size() > 1 else math.inf


def casts_weights_to_half(module: nn.Module) -> bool:
    """Returns whether FSDP's mixed precision gives the module half-precision weights while it runs."""
    is_sharded = isinstance(module, private.sharded_types())
    return is_sharded and private.compute_dtype_of_fsdp(module) in (torch.float16, torch.bfloat16)


def stage_that_runs(modules: Iterable[nn.Module]) -> int | None:
    """Returns the index of the first pipeline stage that runs one of the modules.

    It searches the heap, so it is slow.
    """
    if not (kinds := private.stage_types()):
        return None
    ids = set(map(id, modules))
    stages = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return min(
        (stage.stage_index for stage in stages if not ids.isdisjoint(map(id, stage.submod.modules()))), default=None
    )

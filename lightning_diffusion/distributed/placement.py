"""How many processes a command has, and who starts them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning_diffusion.errors import UserError

Launcher = Literal["local", "torchrun", "slurm"]


@dataclass(frozen=True)
class Placement:
    launcher: Launcher
    devices: int  # processes on each node
    nodes: int
    gpus: tuple[int, ...] | None = None  # when `trainer.devices` lists them

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def needs_launching(self) -> bool:
        """Whether this process still has to start the node's ranks."""
        return self.launcher == "local" and self.devices > 1 and "LOCAL_RANK" not in os.environ

    @classmethod
    def of(cls, trainer: Mapping[str, Any]) -> "Placement":
        """Returns the placement given by the `trainer.*` keys and the environment, and refuses if they disagree."""
        gpus, count, nodes = _requested(trainer)
        env = os.environ

        if "TORCHELASTIC_RUN_ID" in env:
            per_node = int(env["LOCAL_WORLD_SIZE"])
            found = cls("torchrun", per_node, int(env["WORLD_SIZE"]) // per_node, gpus)
            return found._agreeing(count, nodes, "torchrun", "--nproc-per-node", "--nnodes")
        if int(env.get("SLURM_NTASKS", 1)) > 1 and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
            return _slurm_placement(gpus)._agreeing(count, nodes, "SLURM", "--ntasks-per-node", "--nodes")

        nodes = nodes or 1
        if nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= env.keys():
            raise UserError(
                f"trainer.num_nodes={nodes} needs a process on every node. Use SLURM or torchrun, or run this command "
                "on each node with MASTER_ADDR, MASTER_PORT and NODE_RANK set."
            )
        return cls("local", count or _gpu_count(trainer) or 1, nodes, gpus)

    @classmethod
    def asked_for(cls, trainer: Mapping[str, Any]) -> "Placement":
        """Returns the placement from the `trainer.*` keys alone, for a run that may take place on another machine."""
        gpus, count, nodes = _requested(trainer)
        return cls("local", count or _gpu_count(trainer) or 1, nodes or 1, gpus)

    def _agreeing(self, devices: int | None, nodes: int | None, who: str, per_node: str, node_flag: str) -> "Placement":
        if devices not in (None, self.devices):
            raise UserError(
                f"{who} started {self.devices} tasks per node, but trainer.devices={devices}. Each task drives one "
                f"device, so set trainer.devices={self.devices} (or auto), or {per_node}={devices}."
            )
        if nodes not in (None, self.nodes):
            raise UserError(
                f"{who} started tasks on {self.nodes} nodes, but trainer.num_nodes={nodes}. "
                f"Set trainer.num_nodes=auto, or {node_flag}={nodes}."
            )
        return self


def _requested(trainer: Mapping[str, Any]) -> tuple[tuple[int, ...] | None, int | None, int | None]:
    """Returns the listed GPU indices, the number of devices per node, and the number of nodes, each None if not set."""
    devices = trainer.get("devices", 1)
    gpus = tuple(devices) if isinstance(devices, list) else None
    if gpus is not None and (len(set(gpus)) < len(gpus) or not all(isinstance(i, int) and i >= 0 for i in gpus)):
        raise UserError(f"trainer.devices={devices} must list different GPU numbers, as in [0,2].")
    count = _count("devices", devices if gpus is None else len(gpus))
    return gpus, count, _count("num_nodes", trainer.get("num_nodes", "auto"))


def _slurm_placement(gpus: tuple[int, ...] | None) -> Placement:
    env = os.environ
    tasks, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    if env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env:
        raise UserError(f"This SLURM job has {tasks} tasks, but only one is running. Put srun before the command.")
    if tasks % nodes or "," in env.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise UserError(f"SLURM spread {tasks} tasks unevenly over {nodes} nodes. Use --ntasks-per-node, not --ntasks.")
    return Placement("slurm", tasks // nodes, nodes, gpus)


def _count(key: str, value: Any) -> int | None:
    """Validates a device or node count and returns it, or None for `auto`."""
    if value in ("auto", -1, None):
        return None
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise UserError(f"trainer.{key}={value} is not valid: it should be auto or a number above 0.")
    return value


def _gpu_count(trainer: Mapping[str, Any]) -> int:
    if trainer.get("accelerator") in ("cpu", "mps"):
        return 0
    import torch

    return torch.cuda.device_count()


def is_first_process() -> bool:
    """Returns whether this is rank 0, which prints the output. It works even before the process group exists."""
    env = os.environ
    names = ["RANK"] if "RANK" in env else ["SLURM_PROCID", "NODE_RANK", "LOCAL_RANK"]
    return not any(int(env.get(name) or 0) for name in names)


def threads_per_process(devices: int) -> int:
    if "SLURM_CPUS_PER_TASK" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // devices)

"""Requeueing a SLURM job, and choosing how many GPUs to request."""

import logging
import os
import re
import subprocess

log = logging.getLogger(__name__)


def _ask(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout


def requeue() -> None:
    """Puts this job back in SLURM's queue, unless someone has cancelled it."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        return
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # An array's own id would name all of its jobs.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        # scancel and preemption both send SIGTERM. A cancelled job has left the running state by now.
        state = _ask("scontrol", "show", "job", job)
        if re.search(r"\bJobState=RUNNING\b", state) and re.search(r"\bBatchFlag=[1-9]", state):
            log.info("Requeueing SLURM job %s.", job)
            _ask("scontrol", "requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()
        log.warning("Could not requeue SLURM job %s (%s). Submit it again to continue.", job, reason)


def gpus_to_request(accelerator: str, devices: int) -> int | None:
    """Returns how many GPUs to request: one per task, or None if the run is for CPUs or the cluster has no GPUs."""
    if accelerator == "auto":
        try:
            return devices if "gpu" in _ask("sinfo", "--noheader", "--format=%G") else None
        except (OSError, subprocess.SubprocessError):
            return devices
    return None if accelerator == "cpu" else devices

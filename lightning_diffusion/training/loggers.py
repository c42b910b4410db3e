"""Lightning's loggers, set up to continue across resumes."""

from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import Config
from lightning_diffusion.errors import UserError, missing_extra


def build_loggers(config: Config, run_id: str, step: int) -> list[Logger]:
    """For a run that continues after `step`."""
    loggers = []
    for name, section in (config.get("logger") or {}).items():
        if not section:
            continue
        extra: dict[str, Any] = {}
        if section.get("id", "") is None:  # With a steady id, a hosted logger continues its run after a resume.
            section = {**section, "id": run_id}
        if section["_target_"].endswith(TensorBoardLogger.__name__):
            extra["purge_step"] = step + 1  # Hides what a killed run logged after its last checkpoint.
        try:
            logger = build(section, Logger, f"logger.{name}", **extra)
        except ModuleNotFoundError as error:
            raise (
                missing_extra("logger=wandb", name) if name == "wandb" else UserError(f"logger.{name}: {error}")
            ) from error
        logger.log_hyperparams(config)
        loggers.append(logger)
    return loggers

import warnings

import torch
from lightning import Callback

seen = []


class Waits(Callback):
    """Notes where the host waits for the device, from the start of the third batch to the start of the fourth."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2:
            self._catching = warnings.catch_warnings(record=True)
            self._caught = self._catching.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        elif index == 3:
            torch.cuda.set_sync_debug_mode("default")
            self._catching.__exit__(None, None, None)
            waits = [found for found in self._caught if "called a synchronizing" in str(found.message)]
            seen.append([f"{found.filename}:{found.lineno} {found.message}" for found in waits])

import torch
from lightning import Callback


class SameWeights(Callback):
    """Fails a run whose ranks have drifted apart."""

    def on_train_end(self, trainer, module):
        for parameter in module.parameters():
            first, *others = module.all_gather(parameter.detach())
            assert others and all(torch.equal(first, other) for other in others)

"""A user's own DataLoader of float images or plain latents."""

import pytest
import torch
from lightning import Trainer, seed_everything

from lightning_diffusion import MaskDiTModule, UserError

PIXELS = torch.randint(256, (4, 3, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
LABELS = torch.tensor([0, 1, 0, 1])


def trained_on(batch, channels=3):
    seed_everything(0, verbose=False)
    module = MaskDiTModule(channels, 8, 2, width=16, depth=1, heads=2, use_decoder=False, latent_scale=[0.5])
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(accelerator="cpu", max_steps=2, **quiet).fit(module, torch.utils.data.DataLoader([batch] * 2, None))
    return module.state_dict()


def test_floats_train_as_their_pixels_and_moments_do():
    wanted = trained_on((PIXELS, LABELS))
    for batch in ((PIXELS / 127.5 - 1, LABELS), {"images": PIXELS / 127.5 - 1, "labels": LABELS}):
        torch.testing.assert_close(trained_on(batch), wanted)
    mean = torch.randn(4, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    moments = {"moments": torch.cat([mean, torch.full_like(mean, -30)], 1), "labels": LABELS}
    torch.testing.assert_close(trained_on((0.5 * mean, LABELS), 4), trained_on(moments, 4))


@pytest.mark.parametrize(
    ("values", "reason"),
    [(PIXELS / 255, "Normalize"), (PIXELS.float(), "−1 to 1"), (PIXELS[:, [0, 1, 2, 0]] / 10 - 13, "scaling_factor")],
)
def test_floats_in_another_scale_are_refused(values, reason):
    with pytest.raises(UserError, match=reason):
        trained_on((values, LABELS), values.shape[1])

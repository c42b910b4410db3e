"""The scores of a comparison, on features whose right answers are known."""

import pytest
import torch

from lightning_diffusion.metrics.fine_tuning import RealImages, Samples, Scores, recommend


def around(centre, count, seed):
    return torch.eye(64)[centre] + 0.125 * torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("held_out", [0, 1, 100])
def test_fresh_samples_copy_one_time_in_twenty_and_memorised_ones_always(held_out):
    train = around(0, 200, 0)
    real, base = RealImages(train, around(0, held_out, 1)), Samples(*2 * [[around(1, 2000, 2)]])
    fresh = real.score(Samples([around(0, 2000, 3)], base.others), base)
    # Each feature has as much noise as signal, so two of one centre have a cosine of ½.
    assert fresh == pytest.approx(Scores(likeness=0.5, copying=0.05, variety=1, drift=0), abs=0.035)
    memorised = real.score(Samples(*2 * [[train[[0] * 2000]]]), base)
    assert (memorised.copying, memorised.variety, memorised.drift) == pytest.approx((1, 0, 1), abs=0.12)


def test_duplicates_among_the_images_do_not_hide_copying():
    train = around(0, 10, 0)
    samples = Samples(*2 * [[train + 0.3 * around(0, 10, 1)]])
    assert RealImages(torch.cat([train, train]), train[:0]).score(samples, samples).copying == 1


def test_one_seed_has_no_variety_and_one_image_can_be_scored():
    samples = Samples(*2 * [[around(0, 1, 0)]])
    scores = RealImages(around(0, 1, 0), around(0, 0, 0)).score(samples, samples)
    assert (scores.copying, scores.variety) == (1, None)


@pytest.mark.parametrize(
    ("rows", "wanted", "reason"),
    [
        ([(0.3, 0), (0.5, 0.1), (0.7, 0.6)], 1, "60% of its samples copy"),
        ([(0.3, 0), (0.5, 0), (0.4, 0)], 1, "highest likeness (0.50"),
        ([(0.1, 0), (0.6, 0.5), (0.7, 0.9)], 1, "also copies"),
        ([(0.1, 0), (0.2, 0)], None, "Train longer"),
    ],
)
def test_the_recommendation(rows, wanted, reason):
    row, words = recommend([Scores(*one, 1, 0) for one in rows], Scores(0.2, 0, 1, 0))
    assert row == wanted and reason in words

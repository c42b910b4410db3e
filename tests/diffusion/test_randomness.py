import torch
from scipy import stats

from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys, splitmix64


def test_splitmix64_matches_unbounded_integer_arithmetic():
    state, wanted = 1234567, []
    for _ in range(100):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        wanted.append(z ^ z >> 31)
    assert [value % 2**64 for value in splitmix64(1234567, torch.arange(100)).tolist()] == wanted


def test_draws_have_their_distributions():
    random = ExampleRandom(example_keys(0, "train", torch.arange(1000)))
    assert stats.kstest(random.uniform("u", 200).flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(random.normal("n", 200).flatten(), "norm").pvalue > 0.01
    assert stats.chisquare(random.permutation("p", 10)[:, 0].bincount()).pvalue > 0.01


def test_examples_names_seeds_and_purposes_are_uncorrelated():
    rows = [
        ExampleRandom(example_keys(seed, purpose, torch.arange(3))).normal(name, 20_000)
        for seed in (0, 1)
        for purpose in ("train", "validation")
        for name in ("noise", "sigma")
    ]
    assert (torch.cat(rows).corrcoef() - torch.eye(24)).abs().max() < 0.03


def test_an_example_draws_the_same_in_any_batch():
    keys = example_keys(3, "train", torch.arange(37))
    alone = [ExampleRandom(key[None]).normal("noise", 3, 7) for key in keys]
    assert torch.equal(torch.cat(alone), ExampleRandom(keys).normal("noise", 3, 7))

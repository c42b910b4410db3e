import random
from itertools import islice

from lightning_diffusion.data.stream import EpochOrder, Stream


def examples(count, start, batches, batch_size, ranks=1, seed=0):
    streams = [Stream(EpochOrder(range(count), seed), seed, batch_size, start, rank, ranks) for rank in range(ranks)]
    turns = islice(zip(*streams, strict=True), batches)
    return [example for turn in turns for plan in turn for example in zip(plan.indices, plan.keys, strict=True)]


def test_each_epoch_has_every_example_once_in_a_new_order_with_new_noise():
    indices, keys = zip(*examples(50, 0, 25, 6), strict=True)
    epochs = [indices[start : start + 50] for start in (0, 50, 100)]
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len({*epochs, tuple(range(50))}) == 4
    assert len(set(keys)) == 150
    assert examples(50, 0, 1, 50, seed=1) != examples(50, 0, 1, 50)


def test_the_stream_is_the_same_from_any_start_at_any_batch_size_and_rank_count():
    draw = random.Random(0).randint
    for _ in range(50):
        count, start, batch_size, ranks = draw(1, 30), draw(0, 70), draw(1, 9), draw(1, 4)
        whole = examples(count, 0, 1, start + 3 * batch_size * ranks)
        assert examples(count, start, 3, batch_size, ranks) == whole[start:]


def test_a_distant_start_needs_no_replay():
    assert sorted(index for index, _ in examples(10, 10**15, 1, 10)) == list(range(10))

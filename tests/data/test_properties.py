"""Seeded properties of the stream, the buckets and the cache, at sizes from 1 to a few hundred and with duplicates."""

import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from random import Random
from threading import Barrier

import numpy as np
import torch
from PIL import Image

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.cache.packs import Packs
from lightning_diffusion.cache.tensor_store import TensorStore
from lightning_diffusion.data.captioned.buckets import Bucketing, BucketOrder
from lightning_diffusion.data.stream import EpochOrder, Stream

SIZES = [*range(1, 25), *range(25, 330, 16)]


def with_repeats(random, count):
    return [index for index in range(count) for _ in range(random.choice([1, 1, 1, 2, 5]))]


def test_an_epoch_has_each_example_as_often_as_it_is_listed_however_the_ranks_divide_it():
    random = Random(0)
    for count in SIZES:
        indices, batch, ranks = with_repeats(random, count), random.randint(1, 9), random.randint(1, 4)
        streams = [Stream(EpochOrder(indices, count), count, batch, 0, rank, ranks) for rank in range(ranks)]
        turns = islice(zip(*streams, strict=True), -(-2 * len(indices) // (batch * ranks)))
        seen = [pair for turn in turns for plan in turn for pair in zip(plan.indices, plan.keys, strict=True)]
        for start in (0, len(indices)):
            assert Counter(index for index, _ in seen[start : start + len(indices)]) == Counter(indices)
        assert len({key for _, key in seen}) == len(seen)


def test_a_step_stays_in_one_bucket_every_example_has_its_turns_and_any_position_is_found_directly():
    random = Random(1)
    for count in SIZES:
        home, batch = [min(random.randrange(7), random.randrange(7)) for _ in range(count)], random.randint(1, 12)
        indices = with_repeats(random, count)
        buckets = [[index for index in indices if home[index] == bucket] for bucket in sorted(set(home))]
        order = BucketOrder(buckets, count, batch)
        seen = [order[position] for position in range(order.steps_for(3, batch) * batch)]
        assert all(len({home[index] for index in seen[at : at + batch]}) == 1 for at in range(0, len(seen), batch))
        turns = Counter(seen)
        assert all(turns[index] >= 3 * repeats for index, repeats in Counter(indices).items())
        assert len(seen) < 3 * len(indices) + batch * len(buckets)
        position = random.randrange(len(seen))
        assert BucketOrder(buckets, count, batch)[position] == seen[position]


def test_any_picture_fills_a_bucket_within_the_area():
    random = Random(2)
    for _ in range(300):
        side, size = random.choice([32, 64, 96]), (random.randint(1, 300), random.randint(1, 300))
        framing = Bucketing(True, None, None, None, random.random() < 0.3, "bilinear").framing(side)
        width, height = bucket = framing.bucket(size)
        assert width % framing.step == height % framing.step == 0
        assert width * height <= side**2 or (framing.no_upscale and min(bucket) == framing.step)
        framed = framing.frame(Image.new("RGB", size, (9, 99, 199)), bucket, position=random.random())
        assert framed.shape == (3, height, width) and (framed == np.array([9, 99, 199])[:, None, None]).all()


def test_the_cache_encodes_each_distinct_value_once_over_any_launches(tmp_path):
    random = Random(3)
    for count in SIZES[::3]:
        encoded = Counter()

        def encode(value, encoded=encoded):
            encoded[value] += 1
            return {"value": torch.full((1, value % 7 + 1), value)}

        for _ in range(3):
            wanted = {digest(value): value for value in random.choices(range(count), k=count)}
            store = TensorStore(tmp_path / str(count), threads=1)
            store.fill(wanted, int, encode, "")
            assert all(store.read(key)["value"].tolist() == [value] * (value % 7 + 1) for key, value in wanted.items())
        assert set(encoded.values()) == {1}


def rows_in(folder):
    total = 0
    for path in folder.glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            total += database.execute("SELECT count(*) FROM entries WHERE rowid > 0").fetchone()[0]
    return total


def test_jobs_that_merge_at_once_leave_each_entry_once(tmp_path):
    keys = [digest(number) for number in range(205)]
    for start in range(0, 205, 5):
        with Packs(tmp_path).adding() as add:
            for key in keys[start : start + 8]:  # Jobs that encode at once write some entries twice.
                add(key, key.encode())
    barrier = Barrier(4)

    def merge(_):
        packs = Packs(tmp_path)
        packs.refresh()
        barrier.wait()
        packs.tidy()

    with ThreadPoolExecutor(4) as jobs:
        list(jobs.map(merge, range(4)))
    assert rows_in(tmp_path) == 205
    assert Packs(tmp_path).everything() == {key: key.encode() for key in keys}

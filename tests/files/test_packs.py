import os
import sqlite3
from contextlib import closing
from random import Random

import pytest

from lightning_diffusion.cache.hashing import digest
from lightning_diffusion.cache.packs import Packs
from tests.forks import forked
from tests.soak.faults import damage

VALUES = {digest(number): Random(number).randbytes(number * 13) for number in range(300)}


def filled(folder, values=VALUES):
    with Packs(folder).adding() as add:
        for key, value in values.items():
            add(key, value)
    return Packs(folder)


def test_a_pack_is_an_sqlite_file_with_every_value(tmp_path):
    packs = filled(tmp_path)
    assert {key: packs.get(key) for key in VALUES} == packs.everything() == VALUES
    assert packs.lacking([digest(1), digest("absent")]) == [digest("absent")]
    (path,) = tmp_path.iterdir()
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT key, value FROM entries WHERE rowid > 0").fetchall()
    assert {key.decode(): value for key, value in rows} == VALUES


def test_damage_never_gives_a_wrong_value_and_what_it_took_is_lacking(tmp_path):
    lost = []
    for seed in range(60):
        filled(folder := tmp_path / str(seed))
        damage(next(folder.iterdir()), Random(seed))
        packs = Packs(folder)
        assert all(packs.get(key) in (None, value) for key, value in VALUES.items())
        packs.tidy()
        lost.append(packs.lacking(VALUES))
        packs = filled(folder, {key: VALUES[key] for key in lost[-1]})
        assert {key: packs.get(key) for key in VALUES} == VALUES
    assert sum(len(keys) == 1 for keys in lost) > 30


def test_many_small_packs_are_merged_while_another_reader_goes_on(tmp_path):
    for key in list(VALUES)[:40]:
        reader = filled(tmp_path, {key: VALUES[key]})
    wanted = reader.everything()
    Packs(tmp_path).tidy()
    assert len(list(tmp_path.iterdir())) == 1
    assert len(wanted) == 40 and reader.everything() == wanted


def test_what_was_added_before_an_interruption_stays(tmp_path):
    with pytest.raises(KeyboardInterrupt), Packs(tmp_path).adding() as add:
        add(digest(1), b"one")
        raise KeyboardInterrupt
    assert Packs(tmp_path).everything() == {digest(1): b"one"}


def die_while_adding(folder):
    with Packs(folder).adding() as add:
        add(digest(1), b"one")
        os._exit(1)


def test_a_dead_writers_file_is_cleared_and_a_live_ones_is_not(tmp_path):
    with forked(die_while_adding, tmp_path) as child:
        child.wait()
    (dead,) = tmp_path.glob(".*.partial")
    with Packs(tmp_path).adding() as add:
        add(digest(2), b"two")
        Packs(tmp_path).tidy()
        assert not dead.exists()
    assert Packs(tmp_path).everything() == {digest(2): b"two"}

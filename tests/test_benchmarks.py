import pytest
import torch

from benchmarks.race import Result, ours, race, script, table
from benchmarks.turns import extra_memory_mb
from benchmarks.wheels import missing
from tests.running import TINY


def test_extra_memory_is_the_peak_of_live_tensors():
    def work():
        kept = torch.empty(2**20)
        for _ in range(3):
            torch.empty(2**19)
        return kept

    assert extra_memory_mb(work) == 6


def test_a_node_gets_wheels_for_what_it_lacks_or_has_too_old():
    def names(listing):
        return {pin.partition("==")[0] for pin in missing(listing)}

    recent = names(
        "Package Version\n------- -------\ntorch 2.11.0+cu128\ntorchvision 0.26.0\ntransformers   5.1.0\nPyYAML==6.0.2"
    )
    assert "diffusers" in recent and not {"torch", "transformers", "pyyaml"} & recent
    assert "transformers" in names("torch==2.11.0\ntransformers==4.57.0")


def test_speeds_are_paired_by_round_and_utilisation_follows_from_the_flops():
    results = {"plain": Result([1, 4, 2], flops=1e12), "ours": Result([0.5, 2, 1], flops=1e12)}
    assert table(results, 4).splitlines()[-1] == "| ours | 1,000 | 500–2,000 | 2.000× | 2.000–2.000× | 0 | 0 | 25% |"


@pytest.mark.slow
def test_a_race_between_the_train_command_and_a_script():
    size = {"width": 16, "depth": 1, "heads": 2, "decoder_width": 8, "decoder_depth": 1, "decoder_heads": 2}
    plain = script("plain_maskdit", size=size, batch=8, side=8, classes=10)
    results = race({"plain": plain, "ours": ours(*(word for word in TINY if "max_steps" not in word))}, 3, 2)
    assert [len(result.seconds) for result in results.values()] == [3, 3]
    assert results["ours"].flops == pytest.approx(results["plain"].flops, rel=0.15)

"""Which cards the name of a model means."""

import random

import pytest

from gpuslice.core.request.model_names import names_model
from gpuslice.core.request.selector import read_selection

# Each model as the driver reports it, and the number by which people call it.
MODELS = {
    "NVIDIA L4": "L4",
    "NVIDIA L40": "L40",
    "NVIDIA L40S": "L40S",
    "NVIDIA A10": "A10",
    "NVIDIA A10G": "A10G",
    "NVIDIA A100-SXM4-80GB": "A100",
    "NVIDIA A100 80GB PCIe": "A100",
    "A100-PCIE-40GB": "A100",
    "NVIDIA A100-SXM4-40GB MIG 1g.5gb": "A100",
    "NVIDIA RTX A1000": "A1000",
    "NVIDIA A40": "A40",
    "NVIDIA RTX A4000": "A4000",
    "Tesla T4": "T4",
    "NVIDIA T400 4GB": "T400",
    "Tesla V100-SXM2-16GB": "V100",
    "Tesla V100S-PCIE-32GB": "V100S",
    "NVIDIA H20": "H20",
    "NVIDIA H200": "H200",
    "NVIDIA GH200 480GB": "GH200",
    "NVIDIA GeForce RTX 4090": "4090",
}


def respelt(text, rng):
    """As a user, a node label or another system's plugin might have it."""
    text = "".join(rng.choice(" -_") if letter in " -" else letter for letter in text)
    return rng.choice([str.lower, str.upper, str])(rng.choice(["", "NVIDIA-"]) + text)


@pytest.mark.parametrize(
    ("name", "model", "matches"),
    [
        ("NVIDIA L4", "NVIDIA L40S", False),
        ("NVIDIA-Tesla T4", "Tesla T4", True),
        ("NVIDIA-NVIDIA A10", "NVIDIA A10", True),
        ("NVIDIA-NVIDIA A10", "NVIDIA A100 80GB PCIe", False),
        ("NVIDIA A10", "NVIDIA-NVIDIA A10", True),
        ("NVIDIA T4", "NVIDIA-Tesla T4", True),
        ("RTX4090", "NVIDIA GeForce RTX 4090", True),
        ("A10", "NVIDIA A10-4Q", True),
        ("SXM", "NVIDIA A100-SXM4-80GB", False),
        ("A100-80GB", "NVIDIA A100-SXM4-80GB", False),
        ("1g.5gb", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", True),
        ("5gb", "NVIDIA H200 MIG 1g.35gb", False),
        ("1g.10gb.me", "NVIDIA H100 80GB HBM3 MIG 1g.10gb+me", True),
        ("1g.10gb+me", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", False),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", True),
        ("NVIDIA", "NVIDIA L4", True),
        ("*", "NVIDIA L4", False),
        ("L4", "", False),
    ],
)
def test_a_name_is_a_run_of_whole_words(name, model, matches):
    assert names_model(name, model) == matches


@pytest.mark.parametrize("seed", range(5))
def test_a_model_number_means_its_own_cards_and_no_others_however_either_is_spelt(seed):
    rng = random.Random(seed)
    for number in sorted(set(MODELS.values())):
        for model, its_number in MODELS.items():
            assert names_model(respelt(number, rng), respelt(model, rng)) == (number == its_number), (number, model)


@pytest.mark.parametrize("seed", range(5))
def test_any_run_of_words_matches_and_one_that_cuts_a_word_does_not(seed):
    rng = random.Random(seed)
    for _ in range(200):
        # No letter occurs twice, so a cut word cannot be another word.
        letters = iter(rng.sample("abcdefghjklmopqrstuwxyz0123456789", 24))
        words = ["".join(next(letters) for _ in range(rng.randint(2, 4))) for _ in range(rng.randint(1, 6))]
        start = rng.randrange(len(words))
        run, model = " ".join(words[start : rng.randint(start + 1, len(words))]), respelt(" ".join(words), rng)

        assert names_model(respelt(run, rng), model)
        assert not any(names_model(respelt(other, rng), model) for other in (run[1:], run[:-1], run + "i"))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "keys",
    [("gpuslice.io/use-models", "gpuslice.io/avoid-models"), ("nvidia.com/use-gputype", "nvidia.com/nouse-gputype")],
)
def test_a_list_avoids_exactly_the_cards_that_it_would_use(keys, seed):
    rng = random.Random(seed)
    for _ in range(20):
        chosen = rng.sample(sorted(MODELS), rng.randint(1, 3))
        value = ", ".join(respelt(model, rng) for model in chosen)
        use, avoid = (read_selection({key: value}).selector for key in keys)

        assert {model for model in MODELS if use.accepts_model(respelt(model, rng))} == set(chosen)
        assert {model for model in MODELS if not avoid.accepts_model(respelt(model, rng))} == set(chosen)


@pytest.mark.parametrize("key", ["nvidia.com/vgpu-mode", "volcano.sh/vgpu-mode"])
def test_hami_core_avoids_the_instances_that_a_node_still_offers_after_mig_is_turned_off(key):
    selection = read_selection({key: "hami-core"}, offers_mig=False)

    assert selection.selector.accepts("GPU-1", "NVIDIA A100")
    assert not selection.selector.accepts("MIG-1", "NVIDIA A100 MIG 1g.5gb", mig=True)

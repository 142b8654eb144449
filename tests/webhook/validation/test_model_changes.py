"""What a pod is told where matching models by whole words changes its cards."""

import random
import re

import pytest

from gpuslice.core import names
from gpuslice.core.inventory import Card
from gpuslice.core.request.selector import read_selection
from tests.builders import node
from tests.cluster import gpu_pod
from tests.core.request.test_model_names import MODELS
from tests.webhook.objects import deployment
from tests.webhook.reviews import admit, context_of, denial, warnings

USE, AVOID = names.USE_MODELS, "nvidia.com/nouse-gputype"
SIZES = {"NVIDIA L4": 23034, "NVIDIA L40S": 46068, "Tesla T4": 15360}


def cluster_of(sizes, **settings):
    cards = (Card(f"n-{index}", index, model, mib) for index, (model, mib) in enumerate(sizes.items()))
    return context_of(node("n", *cards), **settings)


@pytest.mark.parametrize(
    ("key", "name", "says", "lands_on"),
    [
        (USE, "NVIDIA L4", "no longer matches NVIDIA L40S.*add 'NVIDIA L40S' to still use", "NVIDIA L4,"),
        (AVOID, "L4,T4", "'L4' no longer matches NVIDIA L40S.*add 'NVIDIA L40S' to still avoid it", "NVIDIA L40S,"),
        (USE, "NVIDIA-Tesla T4", "now matches Tesla T4.*write 'Tesla T4'", "Tesla T4,"),
        (AVOID, "NVIDIA-Tesla T4,L40S", "now keeps the pod off Tesla T4.*write 'Tesla T4'", "NVIDIA L4,"),
    ],
)
def test_a_changed_answer_is_said_with_the_card_and_what_to_write(key, name, says, lands_on):
    context = cluster_of(SIZES)

    for obj in (gpu_pod("p", 1000, annotations={key: name}), deployment(1000, annotations={key: name})):
        (warning,) = admit(obj, context)[1].warnings
        assert warning.path.endswith(f"metadata.annotations[{key}]")
        assert re.search(says, warning.message)
        assert f"({lands_on}" in warnings(obj, context, dry_run=True)


@pytest.mark.parametrize("annotations", [{USE: "L4,L40S"}, {USE: "L4", AVOID: "L40S"}, {AVOID: "Tesla T4"}])
def test_nothing_is_said_where_both_rules_choose_the_same_cards(annotations):
    assert warnings(gpu_pod("p", 1000, annotations=annotations), cluster_of(SIZES)) == ""


@pytest.mark.parametrize(("key", "lands_on"), [(USE, "NVIDIA L4,"), (AVOID, "NVIDIA L40S,")])
def test_a_name_written_as_the_warning_says_keeps_the_new_result_and_ends_the_warning(key, lands_on):
    context = cluster_of({model: SIZES[model] for model in ("NVIDIA L4", "NVIDIA L40S")})
    said = warnings(gpu_pod("p", 1000, annotations={key: "NVIDIA L4"}), context)

    confirmed = gpu_pod("p", 1000, annotations={key: re.search("if you mean that, write '(.*?)'", said)[1]})

    assert warnings(confirmed, context) == ""
    assert f"({lands_on}" in warnings(confirmed, context, dry_run=True)


def test_confirming_one_name_leaves_the_warning_about_another():
    context = cluster_of({**SIZES, "NVIDIA T400": 4096})

    (warning,) = admit(gpu_pod("p", 1000, annotations={AVOID: "=L4, T4"}), context)[1].warnings

    assert warning.message.startswith("'T4' no longer matches NVIDIA T400,")


def test_a_denial_says_so_only_when_the_change_causes_it():
    note = "Models now match by whole words, and earlier releases let this pod have NVIDIA L40S"

    assert denial(gpu_pod("p", 1000, annotations={USE: "L40"}), cluster_of(SIZES)).endswith(note)
    assert denial(gpu_pod("p", 30000, annotations={USE: "L4"}), cluster_of(SIZES)).endswith(note)
    assert "whole words" not in denial(gpu_pod("p", 50000, annotations={USE: "L4"}), cluster_of(SIZES))
    assert "whole words" not in denial(gpu_pod("p", 1000, annotations={USE: "H100"}), cluster_of(SIZES))


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_cards_on_which_the_rules_differ_are_named(seed):
    rng = random.Random(seed)
    written = [*MODELS.values(), *MODELS, *(f"NVIDIA-{model}" for model in MODELS), "A1", "SXM", "Tesla"]
    for _ in range(60):
        models = rng.sample(sorted(MODELS), 5)
        use, avoid = (rng.sample(written, rng.randint(0, 3)) for _ in range(2))
        annotations = {USE: ",".join(use), AVOID: ",".join(avoid)}
        accepts = read_selection(annotations).selector.accepts_model
        before = {m for m in models if not use or any(name.lower() in m.lower() for name in use)}
        before -= {m for m in models if any(name.lower() in m.lower() for name in avoid)}

        context = cluster_of(dict.fromkeys(models, 16384), neverFits="warn")
        said = str(admit(gpu_pod("p", 1000, annotations=annotations), context)[1].warnings)

        named = {model for value in re.findall(r"(?:add|write) '([^'=]*)'", said) for model in value.split(",")}
        assert named == before ^ set(filter(accepts, models)), annotations

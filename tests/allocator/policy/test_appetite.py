import random

import numpy as np
import pytest

from allocator.policy.appetite import appetite_of


@pytest.mark.parametrize("seed", range(5))
def test_the_curves_agree_with_asking_each_pod(seed):
    chance = random.Random(seed)
    pods = [(chance.choice((0, 500, 4000, 9000)), chance.randint(1, 4), chance.randint(1, 9000)) for _ in range(30)]
    appetite = appetite_of(*zip(*pods, strict=True))
    total, all_mib = sum(pod[0] for pod in pods), sum(pod[2] for pod in pods)
    for free in (0, 125, 499, 500, 3000, 9000, 10**9):
        per_mib = free / 8000
        filled = sum(mib * (min(1, per_mib * mib / amount) if amount else 1) for amount, _, mib in pods)
        assert appetite.filled_by(np.array(per_mib * all_mib / total)) == pytest.approx(filled / all_mib)
        fitting = sum(mib for amount, cards, mib in pods if amount / cards <= free)
        assert appetite.fitting(np.array(free)) == pytest.approx(fitting / all_mib)

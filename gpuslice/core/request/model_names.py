"""Matches the name of a GPU model, as a user writes it, against the model that a card reports."""

import re
from functools import lru_cache
from itertools import accumulate, dropwhile

_WORD = re.compile(r"[^\W_]+")
_VENDOR = "nvidia"


@lru_cache(maxsize=4096)
def names_model(name: str, model: str) -> bool:
    """Whether `name` is a run of whole words of `model`, ignoring case, punctuation and a leading NVIDIA."""
    written = _WORD.findall(name.lower())
    # The driver leaves the vendor out of some models, and HAMi's and Volcano's plugins put it in front, even twice.
    wanted = "".join(dropwhile(lambda word: word == _VENDOR, written)) or "".join(written[:1])
    words = _WORD.findall(model.lower())
    letters, edges = "".join(words), {0, *accumulate(map(len, words))}
    return bool(wanted) and any(letters.startswith(wanted, at) and at + len(wanted) in edges for at in edges)

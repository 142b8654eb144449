"""The question that `gpuslice top` puts to `serve`, and the answer.

The API server's proxy does not say who asks. So a caller learns only of the pods whose UIDs it already knows.
"""

from typing import Annotated

from pydantic import BaseModel, Field

from gpuslice.core.usage import UsageReport

# Keeps an answer small, because admission shares the event loop.
MOST_KEYS = 500
# The name of the port in the chart's Service.
USAGE_PORT = "usage"

_Keys = Annotated[frozenset[str], Field(max_length=MOST_KEYS)]


class UsageQuery(BaseModel):
    # By UID.
    pods: _Keys = frozenset()
    # By UUID.
    cards: _Keys = frozenset()


class UsageAnswer(UsageReport):
    # By node, why its use is missing.
    silent: dict[str, str] = Field(default_factory=dict)

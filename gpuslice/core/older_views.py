"""Lets admission use a program's own ClusterView that was written when the protocol had four methods."""

import inspect
from dataclasses import dataclass

from gpuslice.core.cluster_view import NO_TURNOVER, ClusterView, NeverFits, Preview, Turnover
from gpuslice.core.rawjson import Json
from gpuslice.core.request.model import PodRequest


def completed(view: ClusterView) -> ClusterView:
    """The view, with "not known" for an answer to each question that is newer than it."""
    return view if "turnover" in inspect.signature(view.preview).parameters else _Older(view)


@dataclass(frozen=True)
class _Older(ClusterView):
    view: ClusterView

    def largest_card_mib(self, spec: Json, request: PodRequest) -> int | None:
        return self.view.largest_card_mib(spec, request)

    def never_fits(self, request: PodRequest) -> NeverFits | None:
        return self.view.never_fits(request)

    def advertises(self, resource: str) -> bool:
        return self.view.advertises(resource)

    def preview(self, spec: Json, request: PodRequest, replicas: int = 1, turnover: Turnover = NO_TURNOVER) -> Preview:
        return self.view.preview(spec, request, replicas)

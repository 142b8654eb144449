"""Asks NVML which processes have used a card. On a failing card, a call can block indefinitely."""

from contextlib import suppress

import pynvml

from gpuslice.deviceplugin.devices.nvml import NvmlError
from gpuslice.limiter.controller import Sample

# pynvml asks for the number of samples first. Some drivers answer "success" when there are none. If more arrive before
# it has fetched them, its array is too small, and the next call gets them all.
_NO_SAMPLES = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_INSUFFICIENT_SIZE)


class Utilization:
    """Holds NVML open by itself, and lets go at any error, so that the prober can see a reloaded driver."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._open = False

    def since(self, time: float) -> list[Sample]:
        """The samples after `time`, in seconds of the wall clock. An idle card has none."""
        try:
            card = self._card()
            try:
                samples = pynvml.nvmlDeviceGetProcessUtilization(card, round(time * 1e6))
            except pynvml.NVMLError as error:
                if error.value not in _NO_SAMPLES:
                    raise
                return []
        except Exception as error:  # pynvml has errors outside NVMLError
            # NVML counts its users. If it has been shut down under us, a shutdown of ours would end someone else's use.
            if getattr(error, "value", None) == pynvml.NVML_ERROR_UNINITIALIZED:
                self._open = False
            self.close()
            raise NvmlError(str(error).rstrip(".")) from None
        # Some drivers pad the list with empty entries.
        return [Sample(sample.pid, sample.timeStamp / 1e6, sample.smUtil) for sample in samples if sample.timeStamp]

    def of_card(self) -> int | None:
        """The percentage of the last sample period in which anyone had the card, if NVML tells."""
        try:
            percent = int(pynvml.nvmlDeviceGetUtilizationRates(self._card()).gpu)
        except Exception:  # as above; `since` reports what is wrong with the card
            return None
        return percent if percent <= 100 else None

    def _card(self) -> object:
        if not self._open:
            pynvml.nvmlInit()
            self._open = True
        return pynvml.nvmlDeviceGetHandleByUUID(self._uuid)

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

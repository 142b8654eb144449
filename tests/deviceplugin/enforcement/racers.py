"""Runs in a container: four processes race to fill the card through NVIDIA's bindings, and stay unless told to --leave.

Prints one line of JSON: for each process, the card's size, the MiB that it took, and the error that stopped it.
"""

import json
import os
import signal
import sys

MIB = 1 << 20
STEP_MIB = 32
RACERS = 4


def race(ready, go):
    from cuda.bindings import driver

    assert driver.cuInit(0) == (0,)
    error, context = driver.cuDevicePrimaryCtxRetain(0)
    assert (error, *driver.cuCtxSetCurrent(context)) == (0, 0), error
    os.write(ready, b"\n")
    os.read(go, 1)
    taken = 0
    while not (error := driver.cuMemAlloc(STEP_MIB * MIB)[0]):
        taken += STEP_MIB
    return {"total": driver.cuMemGetInfo()[2] // MIB, "taken": taken, "error": error.name}


def stay():
    if "--leave" not in sys.argv:
        signal.pause()
    os._exit(0)


if __name__ == "__main__":
    (reports, report), (go, start) = os.pipe(), os.pipe()
    for _ in range(RACERS):
        if not os.fork():
            try:
                os.write(report, json.dumps(race(report, go)).encode() + b"\n")
            except Exception as error:
                os.write(report, json.dumps({"error": repr(error)}).encode() + b"\n")
            stay()
    with open(reports) as lines:
        failures = [line for _ in range(RACERS) if (line := lines.readline().strip())]
        os.write(start, bytes(RACERS))
        print(f"[{','.join(failures or [lines.readline().strip() for _ in range(RACERS)])}]", flush=True)
    stay()

"""Worker extensions for the tests of running servers."""

import time


class Hanging:
    def __new__(cls, *args, **kwargs):
        print("The worker hangs here.", flush=True)
        time.sleep(3600)


class Failing:
    def __new__(cls, *args, **kwargs):
        raise RuntimeError("The worker fails here.")


class IdleProbe:
    """Stands in for the GPU's probe, where there is no GPU to profile."""

    def start_gpu_probe(self):
        pass

    def stop_gpu_probe(self):
        return {"busy_seconds": 0}

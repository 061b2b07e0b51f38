from cuda_devices import device
from device_standin import cupy
from places import cpu_place, device_place, place

__all__ = ["cpu_place", "cupy", "device", "device_place", "place"]

"""Shows where a workload's time goes, on the GPU and in the host's main thread."""

import cProfile
import pstats
from collections import Counter
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from timing import Workload, read_clock

ROW_COUNT = 22


def profile_workload(workload: Workload) -> list[str]:
    """Run `workload` twice, and return lines with the microseconds per item of its slowest kernels and functions."""
    with profile(activities=[ProfilerActivity.CUDA]) as device_profile:
        start_time = read_clock()
        workload.run()
        seconds = read_clock() - start_time
    kernel_times = Counter[str]()
    for event in device_profile.key_averages():
        if event.device_type == DeviceType.CUDA:
            kernel_times[event.key[:150]] += event.self_device_time_total
    with cProfile.Profile() as host_profile:
        workload.run()
        read_clock()
    function_times = Counter[str]()
    for (file, _, name), (_, _, _, cumulative_seconds, _) in pstats.Stats(host_profile).stats.items():  # type: ignore[attr-defined]
        if "synthfaces" in file:
            function_times[f"{Path(file).stem}.{name}"] += 1e6 * cumulative_seconds

    def format_rows(times: Counter[str]) -> list[str]:
        return [f"{time / workload.item_count:9.1f}  {name}" for name, time in times.most_common(ROW_COUNT)]

    wall_time, device_time = 1e6 * seconds / workload.item_count, kernel_times.total() / workload.item_count
    return [
        f"{wall_time:.1f} us per item, of which the GPU computes for {device_time:.1f}:",
        *format_rows(kernel_times),
        "Functions on the host, with their callees and their waits for the GPU:",
        *format_rows(function_times),
    ]

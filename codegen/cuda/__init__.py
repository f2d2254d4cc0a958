"""The CUDA target: schedules, the CUDA dialect, the runtime, and a simulator that runs the same source on a CPU."""

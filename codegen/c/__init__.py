"""The C target: schedules for CPUs, the runtime and the toolchain."""

"""The schedules for GPUs. Each turns a kernel and a configuration into loops."""

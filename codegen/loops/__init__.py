"""The loop IR, which schedules build and each target prints."""

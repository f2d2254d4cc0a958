"""The schedules: each takes a configuration from `choices`, decides nothing, and builds the loops of one kernel."""

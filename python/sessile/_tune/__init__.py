"""Measured search for schedules: its processes, its records and its progress."""

"""The compute thread: scheduler, round, rows and readback."""

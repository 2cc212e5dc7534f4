"""Run directories: launching a run, and what it stores."""

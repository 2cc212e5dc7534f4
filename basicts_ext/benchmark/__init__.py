"""Batches of training runs, leaderboards and submission bundles."""

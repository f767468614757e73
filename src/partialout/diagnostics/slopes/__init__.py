"""The slopes of many outcomes on many x, one pair at a time."""

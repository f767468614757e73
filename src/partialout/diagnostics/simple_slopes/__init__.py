"""Simple slopes: the slope of x at each value of a moderator."""

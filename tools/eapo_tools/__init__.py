"""What the commands in tools/ share, and `policy.load_policy`. No script imports any of it."""

"""What every torch backend shares: test problems, the accuracy rules and timing."""

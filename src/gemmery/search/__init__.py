"""What holds for every kernel: the protocol of a family, the cost model and lower bounds."""

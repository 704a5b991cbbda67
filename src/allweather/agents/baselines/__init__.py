"""The methods that the ACO-MoE paper compares with, each on the soft actor-critic of `sac`."""

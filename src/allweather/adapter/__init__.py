"""The ACO-MoE adapter: its network, its training and its frozen runtime."""

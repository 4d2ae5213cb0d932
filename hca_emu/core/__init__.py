"""What a host's kernel runs: the MAD layer, the SA client, the CM and rdma_cm."""

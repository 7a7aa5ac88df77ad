"""What a client keeps on a server: leases, pools, weights and regions."""

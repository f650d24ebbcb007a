"""What nodes write to etcd, and what they decide from it. No I/O and no clock."""

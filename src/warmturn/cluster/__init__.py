"""Many workers behind one address: the cluster file, the router process and the launchers."""

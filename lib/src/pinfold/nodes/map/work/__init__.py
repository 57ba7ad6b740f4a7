"""Work that is done a shard at a time, by a pool of processes or an array of tasks."""

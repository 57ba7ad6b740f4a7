"""What a worker does for each kind of node. `spec.job.WORK` names them."""

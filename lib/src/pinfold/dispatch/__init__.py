"""From an experiment's runs to jobs, and from jobs to workers."""

"""From the nodes that an experiment wants to ids and jobs, and seeing those jobs through."""

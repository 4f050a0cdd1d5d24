"""All that touches Ray: worker, supervisor, controller, collective backend and cluster."""

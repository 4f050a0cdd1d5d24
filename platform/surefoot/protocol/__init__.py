"""What workers, supervisors and the controller send each other."""

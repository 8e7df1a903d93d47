"""What rows that no bound counts may do for a run, at no cost."""

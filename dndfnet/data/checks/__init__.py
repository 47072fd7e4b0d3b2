"""What `dndfnet-data check` shows."""

"""What a run needs from its surroundings: ranks, files, signals and logs."""

"""One step, the leaf schedules, the loop and the planner."""

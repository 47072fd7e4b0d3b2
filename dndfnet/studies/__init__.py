"""Several runs that belong together: a grid, a fair sweep, or the stages of a study's file.

Each only says which runs are wanted next (`study.Work`). They share one runner, budget, plan,
status and report.
"""

"""Planners turn problems into launches. There is one for GPUs and one for the CPU."""

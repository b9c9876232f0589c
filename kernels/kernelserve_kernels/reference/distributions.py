"""Histograms and quantiles."""

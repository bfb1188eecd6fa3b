"""Datasets: any source in, tasks out."""

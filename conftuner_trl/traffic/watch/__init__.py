"""Thresholds, audits and the monitor, for a model that rates live traffic."""

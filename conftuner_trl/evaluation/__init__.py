"""How good a confidence is: metrics, the calibrated estimate, the free rivals and the report. None needs a model."""

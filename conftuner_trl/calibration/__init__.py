"""From ratings and labels to `calibrated`, the best estimate that a reply or a part of it is right."""

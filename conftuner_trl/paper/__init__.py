"""The paper's baselines, tables and uses of the confidence. The core never imports this wing."""

"""The methods that the paper compares ConfTuner with. A recipe's `method` chooses one."""

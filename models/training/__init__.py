"""Losses for the driving models, and the training of the small ones. No export imports any of this."""

"""Chooses the settings that `tune` changes, and judges the effect of a change."""

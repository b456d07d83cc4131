"""Sizing, findings and actions."""

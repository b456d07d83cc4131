"""Tests of single modules, mostly on made-up recordings."""

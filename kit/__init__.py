"""Kits: candidates to check, tune and time on a machine that has no compiler. Private."""

"""CPU schedules. Private. `tiling.py` says what their tiles and vectors are."""

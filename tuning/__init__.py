"""The search for fast schedules. Private."""

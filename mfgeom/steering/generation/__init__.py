"""Seeded text under any conditions."""

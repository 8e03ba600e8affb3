"""Masks by llguidance, which takes every kind of constraint."""

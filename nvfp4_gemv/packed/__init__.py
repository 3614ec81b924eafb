"""Weights that stay quantised inside ordinary modules. It knows torch, and no model class."""

"""Preference tuning: making a chosen reply likelier than a rejected one."""

"""Results that another experiment has published."""

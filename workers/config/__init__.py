"""Engine options and sampling parameters, each declared once."""

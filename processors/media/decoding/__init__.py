"""Image file formats: opening them with Pillow, their orientation and their colour."""

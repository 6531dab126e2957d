"""A simulated GPU behind the real engine, preprocessing, Ray Data and Serve."""

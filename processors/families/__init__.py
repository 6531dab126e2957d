"""One processor for each native model family, and their base class."""

"""What a token may name in place of a slot of recurrent state. The scheduler uses these too."""

NO_SLOT = -1  # read: start from zeros. Write: keep nothing.
PREVIOUS_TOKEN = -2  # read: go on from the token before, in this step

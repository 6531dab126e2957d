"""Images and messages in; token ids, tiles and a layout out: one file a family."""

"""The node driver, which resolves files and remote code, then spawns a node's workers."""

"""Everything that is worked out from the pairs, for the rules to consult. Nothing here gives a verdict."""

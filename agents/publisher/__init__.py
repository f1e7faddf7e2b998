"""The publisher: cuts in, versions out, and the verdict on a canary."""
